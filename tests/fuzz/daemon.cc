#include "tests/fuzz/daemon.h"

#include "expertd/v1/execute.pb.h"
#include "google/protobuf/stubs/logging.h"
#include "google/protobuf/text_format.h"
#include "tests/support/checkpoint.h"
#include "tests/support/files.h"

namespace expertd::fuzz {

Served::Served() {
  google::protobuf::SetLogHandler(nullptr);
  daemon.rings = &rings;
  daemon.max_request_bytes = daemon.indexer_scratch_bytes = 16 << 20;
  service::Device& cpu = *daemon.devices.emplace_back(
      service::Device::Open(test::ModuleDir(), "cpu", {.threads = 1}).value());
  daemon.queues.push_back(service::DeviceQueue::Start(cpu, {.sample_every = 2}).value());
  const test::TempDir folder;
  test::WriteCheckpoint(folder.path(), test::DeepseekV3());
  daemon.models.Add(service::LoadModel(folder.path(), cpu).value());
  lease = daemon.leases.Find(daemon.leases.Attach("", {}).value()).value();
}

Served& TheDaemon() {
  static auto* const served = new Served;
  return *served;
}

std::string Request(const std::string& text) {
  v1::ExecuteRequest request;
  if (!google::protobuf::TextFormat::ParseFromString(text, &request)) std::abort();
  return request.SerializeAsString();
}

}  // namespace expertd::fuzz
