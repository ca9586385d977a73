// Reads a family's settings from config.json. Faults are kept in the config's status.

#ifndef EXPERTD_SERVICE_CHECKPOINT_SETTING_READER_H_
#define EXPERTD_SERVICE_CHECKPOINT_SETTING_READER_H_

#include <cstdint>
#include <string>

#include "service/checkpoint/family.h"
#include "service/checkpoint/files/config.h"

namespace expertd::service {

// 0 if the size has neither keys nor a fallback. A list with one value for each layer will do, if
// they are all the same.
int64_t ReadSize(Config& config, const Size& size, int64_t min, int64_t max);
bool ReadFlag(Config& config, const Setting<bool>& setting);
double ReadNumber(Config& config, const Setting<double>& setting);
// A number that is above 0 as an f32, and finite unless it is the fallback.
float ReadPositive(Config& config, const Setting<double>& setting);
std::string ReadChoice(Config& config, const Setting<std::string>& setting, const Names& choices);

// Each refuses `key` if it is there with another value: the family's code does not read it, or
// its implementations disagree on it.
void ExpectFlag(Config& config, const std::string& key, bool value);
void ExpectNumber(Config& config, const std::string& key, double value);
void ExpectText(Config& config, const std::string& key, const Names& values);

// Whether `key` is there, but null.
bool IsNull(const Config& config, const std::string& key);
// Refuses the first of the keys that is there, or else the first.
void Refuse(Config& config, const Names& keys, const std::string& cost);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_SETTING_READER_H_
