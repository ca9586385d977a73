// expertctl bench: a row for each op, token count, client count and door.

#include <algorithm>
#include <functional>

#include "absl/flags/flag.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/measure.h"
#include "client/cpp/base/macros.h"

ABSL_FLAG(std::vector<std::string>, ops, {},
          "Some of empty, topk_softmax, moe_layer and walk; by default the first three");
ABSL_FLAG(std::vector<std::string>, tokens, std::vector<std::string>({"1", "16", "128"}),
          "The token counts");
ABSL_FLAG(std::vector<std::string>, clients, {"1"}, "The counts of clients that call at once");
ABSL_FLAG(std::vector<std::string>, doors, {},
          "Some of unary, stream, ring and auto; by default each that the address has");
ABSL_FLAG(bool, merge, true, "Let the clients' calls run in one batch");
ABSL_FLAG(absl::Duration, gap, absl::ZeroDuration(), "A client's pause after each call");
ABSL_FLAG(int64_t, experts, 128, "The number of experts for topk_softmax");
ABSL_FLAG(int64_t, calls, 2000, "The most calls of a client to time in each row");
ABSL_FLAG(absl::Duration, duration, absl::Seconds(2), "The longest time for each row");

namespace expertd::cli {
namespace {

using Maker = std::function<absl::StatusOr<Workload>(const Client&, int64_t tokens, uint32_t seed)>;

struct Sweep {
  std::vector<int64_t> tokens;
  std::vector<int64_t> clients;
  std::vector<Door> doors;
};

absl::Status CheckRange(const char* flag, int64_t value, int64_t most) {
  if (value >= 1 && value <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("--", flag, " is ", value, ", but must be from 1 to ", most));
}

absl::Status CheckTime(const char* flag, absl::Duration value, absl::Duration most) {
  if (value >= absl::ZeroDuration() && value <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("--", flag, " is ", absl::FormatDuration(value),
                                                 ", but must be from 0 to ",
                                                 absl::FormatDuration(most)));
}

absl::Status BadWord(const char* flag, const std::string& word, const char* wanted) {
  return absl::InvalidArgumentError(
      absl::StrCat("--", flag, " has '", absl::Utf8SafeCEscape(word), "', which is not ", wanted));
}

absl::Status ReadCounts(const char* flag, const std::vector<std::string>& words, int64_t most,
                        std::vector<int64_t>& counts) {
  if (words.empty()) return absl::InvalidArgumentError(absl::StrCat("--", flag, " is empty"));
  for (const std::string& word : words) {
    if (!absl::SimpleAtoi(word, &counts.emplace_back())) return BadWord(flag, word, "a number");
    EXPERTD_CLIENT_TRY(CheckRange(flag, counts.back(), most));
  }
  return absl::OkStatus();
}

absl::Status ReadSweep(const Client& client, Sweep& sweep) {
  EXPERTD_CLIENT_TRY(ReadCounts("tokens", absl::GetFlag(FLAGS_tokens), 1 << 16, sweep.tokens));
  EXPERTD_CLIENT_TRY(ReadCounts("clients", absl::GetFlag(FLAGS_clients), 256, sweep.clients));
  for (const std::string& word : absl::GetFlag(FLAGS_doors)) {
    const std::optional<Door> door = DoorNamed(word);
    if (!door) return BadWord("doors", word, "unary, stream, ring or auto");
    sweep.doors.push_back(*door);
  }
  if (!sweep.doors.empty()) return absl::OkStatus();
  sweep.doors = {Door::kUnary, Door::kStream};
  if (client.local()) sweep.doors.push_back(Door::kRing);
  return absl::OkStatus();
}

absl::StatusOr<Maker> RoutingMaker(const Client& client) {
  RoutingShape shape = {.device = absl::GetFlag(FLAGS_device),
                        .experts = absl::GetFlag(FLAGS_experts),
                        .k = absl::GetFlag(FLAGS_k)};
  EXPERTD_CLIENT_TRY(CheckRange("experts", shape.experts, 4096));
  EXPERTD_CLIENT_TRY(CheckRange("k", shape.k, 64));
  const absl::StatusOr<DeviceList> list = client.ListDevices();
  if (!list.ok()) return list.status();
  if (shape.device.empty() && !list->devices.empty()) shape.device = list->devices.front().name;
  return [shape](const Client& caller, int64_t tokens, uint32_t) mutable {
    shape.tokens = tokens;
    return TopkSoftmax(caller, shape);
  };
}

absl::StatusOr<ModelInfo> ChooseModel(const std::vector<ModelInfo>& models) {
  const std::string name = absl::GetFlag(FLAGS_model);
  std::vector<std::string> names;
  for (const ModelInfo& model : models) {
    if (name == model.name || (name.empty() && models.size() == 1)) return model;
    names.push_back(absl::Utf8SafeCEscape(model.name));
  }
  return absl::InvalidArgumentError("--model must name one of " + absl::StrJoin(names, ", "));
}

absl::StatusOr<Maker> MakerOf(const std::string& op, const Client& client,
                              const std::vector<ModelInfo>& models) {
  if (op == "empty") return [](const Client& caller, int64_t, uint32_t) { return Empty(caller); };
  if (op == "topk_softmax") return RoutingMaker(client);
  if (op != "moe_layer" && op != "walk") {
    return BadWord("ops", op, "empty, topk_softmax, moe_layer or walk");
  }
  if (models.empty()) return absl::NotFoundError(op + " needs a daemon with a --model");
  ModelInfo model;
  EXPERTD_CLIENT_ASSIGN(model, ChooseModel(models));
  // The calls have no token ids, and no picks of their own.
  std::erase_if(model.layers,
                [](const LayerInfo& layer) { return layer.routing != LayerRouting::kScores; });
  if (model.layers.empty()) {
    return absl::NotFoundError(op + " needs a layer that the daemon routes by its scores");
  }
  if (op == "moe_layer") {
    const int64_t number = absl::GetFlag(FLAGS_layer).value_or(model.layers.front().layer);
    std::erase_if(model.layers, [&](const LayerInfo& layer) { return layer.layer != number; });
    if (model.layers.empty()) {
      return absl::NotFoundError(
          absl::StrCat("the model has no MoE layer ", number, " that routes by its scores"));
    }
  }
  return [model](const Client& caller, int64_t tokens, uint32_t seed) {
    return LayersInTurn(caller, model, tokens, seed);
  };
}

// Each row has new clients, so that the daemon has learnt nothing of them.
absl::Status TimeRow(const ClientOptions& options, const Maker& make, Door door, Timing& timing) {
  std::vector<Client> clients(timing.clients);
  std::vector<Workload> workloads;
  for (Client& client : clients) {
    absl::StatusOr<Client> connected = Client::Connect(options);
    if (!connected.ok()) return connected.status();
    client = *std::move(connected);
    absl::StatusOr<Workload> workload = make(client, timing.tokens, workloads.size());
    if (!workload.ok()) return workload.status();
    workloads.push_back(*std::move(workload));
  }
  return Measure(
      workloads,
      {.device = absl::GetFlag(FLAGS_device), .merge = absl::GetFlag(FLAGS_merge), .door = door},
      {absl::GetFlag(FLAGS_calls), absl::GetFlag(FLAGS_duration), absl::GetFlag(FLAGS_gap)},
      timing);
}

}  // namespace

absl::Status Bench(const Client& client, ClientOptions options, std::vector<Timing>& timings) {
  options.lease = true;
  EXPERTD_CLIENT_TRY(CheckRange("calls", absl::GetFlag(FLAGS_calls), 10'000'000));
  EXPERTD_CLIENT_TRY(
      CheckTime("duration", absl::GetFlag(FLAGS_duration), absl::InfiniteDuration()));
  EXPERTD_CLIENT_TRY(CheckTime("gap", absl::GetFlag(FLAGS_gap), absl::Hours(1)));
  Sweep given;
  EXPERTD_CLIENT_TRY(ReadSweep(client, given));
  const absl::StatusOr<std::vector<ModelInfo>> models = client.ListModels();
  if (!models.ok()) return models.status();
  std::vector<std::string> ops = absl::GetFlag(FLAGS_ops);
  if (ops.empty()) {
    ops = {"empty", "topk_softmax"};
    if (!models->empty() || absl::GetFlag(FLAGS_layer) || !absl::GetFlag(FLAGS_model).empty())
      ops.emplace_back("moe_layer");
  }
  std::vector<Maker> makers;
  for (const std::string& op : ops) {
    absl::StatusOr<Maker> maker = MakerOf(op, client, *models);
    if (!maker.ok()) return maker.status();
    makers.push_back(*std::move(maker));
  }

  for (size_t i = 0; i < ops.size(); ++i) {
    const Sweep sweep = ops[i] == "empty" ? Sweep{{0}, given.clients, {Door::kUnary}} : given;
    for (const int64_t tokens : sweep.tokens) {
      for (const int64_t clients : sweep.clients) {
        for (const Door door : sweep.doors) {
          Timing timing = {.name = ops[i], .tokens = tokens, .clients = clients};
          EXPERTD_CLIENT_TRY(TimeRow(options, makers[i], door, timing));
          timings.push_back(std::move(timing));
        }
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace expertd::cli
