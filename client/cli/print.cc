#include "client/cli/print.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace expertd::cli {
namespace {

std::string CacheText(const LayerInfo& layer, uint64_t experts_bytes) {
  if (layer.stream_device.empty()) return "no";
  const std::string host = absl::StrCat("from ", GiB(experts_bytes), " GiB in host memory; ");
  if (layer.stream_tokens == 0) return host + "misses are split with the CPU";
  if (layer.stream_tokens == 1) return host + "misses are fetched";
  if (layer.stream_tokens > kMaxTokens) return host + "misses go to the CPU";
  return absl::StrCat(host, "misses are fetched from ", layer.stream_tokens, " tokens");
}

std::string DevicesText(const LayerInfo& layer) {
  if (layer.shares.empty()) return layer.experts.device;
  return absl::StrJoin(layer.shares, "+", [](std::string* text, const LayerShare& share) {
    absl::StrAppend(text, share.device, "[", share.experts, "]");
  });
}

// A row for each run of layers that lie alike.
Table Placement(const ModelInfo& model) {
  Table table = {{"LAYERS", "DEVICE", "GiB", "CACHED"}};
  for (auto first = model.layers.begin(), next = first; first != model.layers.end(); first = next) {
    uint64_t bytes = 0, experts_bytes = 0;
    while (next != model.layers.end() && next->experts.device == first->experts.device &&
           next->stream_device == first->stream_device) {
      experts_bytes += next->experts.bytes;
      for (const LayerShare& share : next->shares) {
        if (!share.cached)
          experts_bytes -= next->experts.bytes / next->experts.experts * share.experts;
      }
      bytes += next++->bytes;
    }
    table.push_back({next - first == 1 ? absl::StrCat(first->layer)
                                       : absl::StrCat(first->layer, "-", next[-1].layer),
                     DevicesText(*first), GiB(bytes), CacheText(*first, experts_bytes)});
  }
  return table;
}

Json ToJson(const LayerInfo& layer) {
  const ExpertsInfo& info = layer.experts;
  Json shares = Json::array();
  for (const LayerShare& share : layer.shares) {
    shares.push_back({{"device", share.device},
                      {"first_expert", share.first_expert},
                      {"experts", share.experts},
                      {"bytes", share.bytes},
                      {"cached", share.cached}});
  }
  return {{"layer", layer.layer},
          {"hidden", layer.hidden},
          {"top_k", layer.top_k},
          {"shared_intermediate", layer.shared_intermediate},
          {"bytes", layer.bytes},
          {"cached", !layer.stream_device.empty()},
          {"stream_device", layer.stream_device},
          {"stream_tokens", layer.stream_tokens},
          {"shares", shares},
          {"experts",
           {{"device", info.device},
            {"dtype", DTypeName(info.dtype)},
            {"experts", info.experts},
            {"hidden", info.hidden},
            {"intermediate", info.intermediate},
            {"first_expert", info.first_expert},
            {"global_experts", info.global_experts},
            {"bytes", info.bytes}}}};
}

template <typename T>
std::span<const T> Row(const Routing& routing, const std::vector<T>& values, int64_t token) {
  return std::span(values).subspan(token * routing.k, routing.k);
}

template <typename T>
Json Rows(const Routing& routing, const std::vector<T>& values) {
  Json rows = Json::array();
  for (int64_t token = 0; token < routing.tokens; ++token) {
    rows.push_back(Row(routing, values, token));
  }
  return rows;
}

}  // namespace

void PrintHealth(Format format, const std::string& address, const absl::Status& health) {
  if (format == Format::kText) {
    std::puts(health.ok() ? "serving" : "not serving");
    return;
  }
  Json json = {{"address", address}, {"serving", health.ok()}};
  if (!health.ok()) json["error"] = std::string(health.message());
  PrintJson(json);
}

void PrintUnloaded(Format format, const std::string& model) {
  if (format == Format::kJson) return PrintJson({{"unloaded", model}});
  absl::PrintF("unloaded %s\n", absl::Utf8SafeCEscape(model));
}

void Print(Format format, const DeviceList& list) {
  Json devices = Json::array();
  Table table = {{"DEVICE", "ISA", "FREE GiB", "TOTAL GiB", "DESCRIPTION"}};
  for (const DeviceInfo& device : list.devices) {
    devices.push_back({{"name", device.name},
                       {"description", device.description},
                       {"isa", device.isa},
                       {"uuid", absl::BytesToHexString(device.uuid)},
                       {"total_bytes", device.total_bytes},
                       {"free_bytes", device.free_bytes},
                       {"mappable_regions", device.mappable_regions}});
    table.push_back({device.name, device.isa, GiB(device.free_bytes), GiB(device.total_bytes),
                     device.description});
  }
  if (format == Format::kText) return PrintTable(table);
  PrintJson({{"version", list.version}, {"devices", devices}});
}

void Print(Format format, const std::vector<ModelInfo>& models) {
  Json list = Json::array();
  Table table = {{"MODEL", "FAMILY", "LAYERS", "EXPERTS", "K", "HIDDEN", "DTYPE", "GiB", "SHARD"}};
  for (const ModelInfo& model : models) {
    Json layers = Json::array();
    for (const LayerInfo& layer : model.layers) layers.push_back(ToJson(layer));
    list.push_back({{"name", model.name},
                    {"family", model.family},
                    {"bytes", model.bytes},
                    {"fingerprint", model.fingerprint},
                    {"shard", {{"index", model.shard.index}, {"count", model.shard.count}}},
                    {"layers", layers}});
    const LayerInfo first = model.layers.empty() ? LayerInfo() : model.layers.front();
    table.push_back({model.name, model.family, absl::StrCat(model.layers.size()),
                     absl::StrCat(first.experts.experts), absl::StrCat(first.top_k),
                     absl::StrCat(first.hidden), std::string(DTypeName(first.experts.dtype)),
                     GiB(model.bytes), absl::StrCat(model.shard.index, "/", model.shard.count)});
  }
  if (format == Format::kJson) return PrintJson({{"models", list}});
  PrintTable(table);
  for (const ModelInfo& model : models) {
    std::puts("");
    if (models.size() > 1) absl::PrintF("%s:\n", absl::Utf8SafeCEscape(model.name));
    PrintTable(Placement(model));
  }
}

void Print(Format format, const Routing& routing) {
  if (format == Format::kJson) {
    return PrintJson({{"topk_ids", Rows(routing, routing.ids)},
                      {"topk_weights", Rows(routing, routing.weights)},
                      {"device", routing.report.device},
                      {"kernels", routing.report.kernels}});
  }
  Table table = {{"TOKEN", "IDS", "WEIGHTS"}};
  for (int64_t token = 0; token < routing.tokens; ++token) {
    table.push_back({absl::StrCat(token), absl::StrJoin(Row(routing, routing.ids, token), " "),
                     absl::StrJoin(Row(routing, routing.weights, token), " ")});
  }
  PrintTable(std::move(table));
}

void Print(Format format, const std::vector<Timing>& timings) {
  Json list = Json::array();
  Table table = {{"CALL", "DOOR", "TOKENS", "CLIENTS", "P50 us", "P99 us", "CALLS/s", "GB/s",
                  "DOOR us", "QUEUE us", "DEVICE us", "BATCH", "DEVICE", "KERNELS"}};
  const auto tenths = [](double value) { return absl::StrFormat("%.1f", value); };
  for (const Timing& timing : timings) {
    const std::string door(DoorName(timing.report.door));
    list.push_back({{"call", timing.name},
                    {"door", door},
                    {"tokens", timing.tokens},
                    {"clients", timing.clients},
                    {"calls", timing.calls},
                    {"p50_us", timing.p50_us},
                    {"p99_us", timing.p99_us},
                    {"calls_per_s", timing.calls_per_s},
                    {"gb_per_s", timing.gb_per_s},
                    {"door_us", timing.door_us},
                    {"queued_us", timing.queued_us},
                    {"device_us", timing.device_us},
                    {"batch_calls", timing.batch_calls},
                    {"device", timing.report.device},
                    {"kernels", timing.report.kernels}});
    table.push_back({timing.name, door, absl::StrCat(timing.tokens), absl::StrCat(timing.clients),
                     tenths(timing.p50_us), tenths(timing.p99_us),
                     absl::StrFormat("%.0f", timing.calls_per_s),
                     absl::StrFormat("%.2f", timing.gb_per_s), tenths(timing.door_us),
                     tenths(timing.queued_us), tenths(timing.device_us), tenths(timing.batch_calls),
                     timing.report.device, absl::StrJoin(timing.report.kernels, " ")});
  }
  if (format == Format::kText) return PrintTable(table);
  PrintJson({{"results", list}});
}

void Print(Format format, const Load& load) {
  Json json = {{"resources", Json::object()},
               {"devices", Json::array()},
               {"ops", Json::array()},
               {"layers", Json::array()}};
  const auto whole = [](double value) { return absl::StrFormat("%.0f", value); };
  const auto tenths = [](double value) { return absl::StrFormat("%.1f", value); };
  Table resources(2);
  for (const auto& [name, used] : load.resources) {
    json["resources"][name] = used;
    resources[0].push_back(absl::AsciiStrToUpper(name));
    resources[1].push_back(whole(used));
  }
  Table devices = {{"DEVICE", "BUSY %", "FREE GiB"}};
  for (const Load::Device& device : load.devices) {
    json["devices"].push_back(
        {{"name", device.name}, {"busy", device.busy}, {"free_bytes", device.free_bytes}});
    devices.push_back({device.name, whole(100 * device.busy), GiB(device.free_bytes)});
  }
  Table ops = {{"OP", "CALLS/s", "ERRORS/s", "TOKENS/s", "QUEUE us", "DEVICE us", "BATCH"}};
  for (const Load::Op& op : load.ops) {
    json["ops"].push_back({{"op", op.name},
                           {"calls_per_s", op.calls_per_s},
                           {"errors_per_s", op.errors_per_s},
                           {"tokens_per_s", op.tokens_per_s},
                           {"queued_us", op.queued_us},
                           {"device_us", op.device_us},
                           {"batch_calls", op.batch_calls}});
    ops.push_back({op.name, whole(op.calls_per_s), whole(op.errors_per_s), whole(op.tokens_per_s),
                   tenths(op.queued_us), tenths(op.device_us), tenths(op.batch_calls)});
  }
  Table layers = {{"LAYER", "SAMPLED", "BUSIEST/MEAN", "UNUSED", "BUSIEST EXPERTS"}};
  for (const Load::Layer& layer : load.layers) {
    json["layers"].push_back({{"layer", layer.layer},
                              {"sampled", layer.sampled},
                              {"imbalance", layer.imbalance},
                              {"noise", layer.noise},
                              {"unused", layer.unused},
                              {"busiest", layer.busiest}});
    const std::string number = absl::StrCat(layer.layer), sampled = absl::StrCat(layer.sampled);
    if (layer.imbalance <= layer.noise) {
      layers.push_back({number, sampled, "within noise", "-", "-"});
    } else {
      layers.push_back({number, sampled, tenths(layer.imbalance), absl::StrCat(layer.unused),
                        absl::StrJoin(layer.busiest, " ")});
    }
    if (layer.model.empty()) continue;
    json["layers"].back()["model"] = layer.model;
    layers.back().insert(layers.back().begin(), layer.model);
  }
  // Either every layer has a model or none has.
  if (layers.back().size() > layers[0].size()) layers[0].insert(layers[0].begin(), "MODEL");
  if (format == Format::kJson) return PrintJson(json);
  layers.resize(std::min<size_t>(layers.size(), 11));
  if (isatty(STDOUT_FILENO)) std::fputs("\033[H\033[J", stdout);
  for (const Table& table : {resources, devices, ops, layers}) {
    if (table.size() == 1) continue;
    PrintTable(table);
    std::puts("");
  }
}

}  // namespace expertd::cli
