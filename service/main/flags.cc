#include "service/main/flags.h"

#include <sys/stat.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/flag_names.h"
#include "kernels/layer/module.h"
#include "kernels/ops/checker.h"
#include "service/base/status.h"
#include "service/checkpoint/files/hub_cache.h"
#include "service/observe/log.h"
#include "spdlog/spdlog.h"

namespace {

// Every value that the command line gives a flag, in order. Abseil itself keeps only the last.
template <auto& flag>
std::vector<decltype(absl::GetFlag(flag))>& Given() {
  static std::vector<decltype(absl::GetFlag(flag))> values;
  return values;
}

// For the OnUpdate of a flag, so that it has Given. Abseil calls it first for the default.
template <auto& flag>
void NoteGiven() {
  static bool registered = false;
  if (std::exchange(registered, true)) Given<flag>().push_back(absl::GetFlag(flag));
}

// Of a list flag: all the items given, or else the default's.
template <auto& flag>
std::vector<std::string> AllItems() {
  if (Given<flag>().empty()) return absl::GetFlag(flag);
  std::vector<std::string> items;
  for (const auto& list : Given<flag>()) items.insert(items.end(), list.begin(), list.end());
  return items;
}

constexpr std::string_view kRepeatable[] = {"listen",    "model",        "model_name", "budget_mib",
                                            "placement", "model_admins", "mtp_model",  "ranks"};

}  // namespace

ABSL_FLAG(std::vector<std::string>, listen, {expertd::service::DefaultAddress()},
          "Addresses to serve on, each unix:PATH or HOST:PORT")
    .OnUpdate(NoteGiven<FLAGS_listen>);
ABSL_FLAG(bool, insecure, false, "Allow TCP beyond loopback without TLS");
ABSL_FLAG(std::string, socket_group, "", "The group of the Unix sockets, by name or number");
ABSL_FLAG(std::string, map_weights, "user",
          "Who may map a GPU's weights and launch on them: the daemon's own user, the sockets' "
          "group, or off");
ABSL_FLAG(std::string, tls_cert, "", "A PEM certificate chain, which turns TLS on for TCP");
ABSL_FLAG(std::string, tls_key, "", "Its PEM key");
ABSL_FLAG(std::string, tls_client_ca, "",
          "PEM authorities: TCP clients then need a certificate from one");
ABSL_FLAG(std::optional<uint16_t>, health_port, std::nullopt,
          "A plaintext port for gRPC health checks alone");
ABSL_FLAG(std::optional<uint16_t>, metrics_port, std::nullopt, "An HTTP port for Prometheus");
ABSL_FLAG(std::string, monitor_host, "0.0.0.0", "The IP address of those two ports");
ABSL_FLAG(std::vector<std::string>, devices, {"auto"},
          "Devices such as cuda:0,cpu, the default one first; auto is every GPU, then cpu")
    .OnUpdate(NoteGiven<FLAGS_devices>);
ABSL_FLAG(
    std::string, model, "",
    "A checkpoint's folder, or ORG/NAME in the Hugging Face Hub's cache; repeat it for several")
    .OnUpdate(NoteGiven<FLAGS_model>);
ABSL_FLAG(std::string, model_name, "",
          "The model's name, once for each --model; by default its folder's")
    .OnUpdate(NoteGiven<FLAGS_model_name>);
ABSL_FLAG(std::string, mtp_model, "",
          "A checkpoint whose multi-token prediction layers become the model NAME:mtp")
    .OnUpdate(NoteGiven<FLAGS_mtp_model>);
ABSL_FLAG(std::string, model_root, "",
          "A folder of checkpoints, which `expertctl load` and `unload` may name");
ABSL_FLAG(std::vector<std::string>, model_admins, {},
          "Names in the client certificates that may load and unload models")
    .OnUpdate(NoteGiven<FLAGS_model_admins>);
ABSL_FLAG(std::string, dtype, "auto",
          "Of the weights and activations: auto, bf16 or bfloat16, f16 or float16, f32 or float32");
ABSL_FLAG(std::string, quantize, "off",
          "fp8 or int4 rounds the routed experts to that format as they are loaded");
ABSL_FLAG(
    std::string, activations, "auto",
    "fp8 or int8 lets a kernel quantise the activations of quantised experts to that, and exact "
    "does not; auto follows what the checkpoint declares");
ABSL_FLAG(bool, batch_invariant, false,
          "Give a token the same bits in a call of any size; the expert cache then fetches every "
          "miss");
ABSL_FLAG(std::string, shard, "0/1",
          "I/N loads the Ith of N shares of each layer's experts; I%N takes I modulo N");
ABSL_FLAG(
    std::vector<std::string>, budget_mib, {},
    "MiB for all models and their workspace: N for each GPU, or DEVICE=N; by default what is free")
    .OnUpdate(NoteGiven<FLAGS_budget_mib>);
ABSL_FLAG(std::vector<std::string>, placement, {},
          "Layers that must go on a device, such as cuda:0=0-11,cpu=12")
    .OnUpdate(NoteGiven<FLAGS_placement>);
ABSL_FLAG(
    std::vector<std::string>, ranks, {},
    "The GPUs that split each layer's experts evenly, as an engine's ranks: cuda:0+cuda:1, or "
    "for each stage of a pipeline cuda:0=0-23,cuda:1=24-; other layers are not loaded")
    .OnUpdate(NoteGiven<FLAGS_ranks>);
ABSL_FLAG(uint32_t, reserve_tokens, 8192,
          "Each device that has layers reserves a workspace for calls of so many tokens")
    .OnUpdate(NoteGiven<FLAGS_reserve_tokens>);
ABSL_FLAG(
    std::string, stream_tokens, "auto",
    "From so many tokens a call fetches all that the expert cache lacks, and below that the "
    "CPU takes it; off leaves it all to the CPU, and auto splits each call by measured rates");
ABSL_FLAG(bool, describe, false,
          "Print what --model would load, as JSON, and exit; with --devices, --budget_mib, "
          "--placement, --ranks or --reserve_tokens also where");
ABSL_FLAG(bool, routers_only, false,
          "With --describe: print only the router_fingerprint, which needs no routed experts");
ABSL_FLAG(std::string, module_dir, expertd::DefaultModuleDirectory(),
          "The folder of the kernel modules");
ABSL_FLAG(uint16_t, cpu_threads, 0,
          "Threads of the CPU device and of the expert caches' pool; 0 for one on each core, of "
          "which the caches leave two CPUs free for each GPU");
ABSL_FLAG(std::string, cpu_isa, "", "The newest CPU instruction set to use, such as avx2");
ABSL_FLAG(std::string, cuda_isa, "", "The newest CUDA instruction set to use, such as sm_80");
ABSL_FLAG(uint32_t, indexer_scratch_mib, 256, "MiB of scratch that an IndexerSelect call works in");
ABSL_FLAG(uint32_t, max_lease_mib, 0,
          "MiB of regions, weights and rings per lease; with 0, a connection may take 15/16 of the "
          "memory that others leave");
ABSL_FLAG(uint32_t, max_lease_regions, 4096,
          "Regions and sets of weights per lease; 0 for no limit");
ABSL_FLAG(uint32_t, max_lease_calls, 1024, "Calls in flight per lease; 0 for no limit");
ABSL_FLAG(uint32_t, max_lease_rings, 128, "Rings per lease; 0 for no limit");
ABSL_FLAG(uint32_t, max_lease_plans, 1024, "Plans per lease; 0 for no limit");
ABSL_FLAG(std::optional<uint32_t>, max_lease_inline_mib, std::nullopt,
          "MiB of requests and replies in flight per lease; by default a quarter of the free "
          "memory, and at least 512; 0 for no limit");
ABSL_FLAG(uint32_t, max_total_mib, 0,
          "MiB of regions, weights and rings of all leases; 0 for what the memory holds");
ABSL_FLAG(uint32_t, max_total_regions, 32768,
          "Regions and sets of weights of all leases; 0 for no limit");
ABSL_FLAG(uint32_t, max_total_calls, 16384, "Calls in flight of all clients; 0 for no limit");
ABSL_FLAG(uint32_t, max_total_rings, 1024, "Rings of all leases; 0 for no limit");
ABSL_FLAG(uint32_t, max_total_plans, 16384, "Plans of all leases; 0 for no limit");
ABSL_FLAG(uint32_t, max_total_leases, 4096,
          "Leases, of which one connection may have a quarter; 0 for no limit");
ABSL_FLAG(uint32_t, max_total_inline_mib, 0,
          "MiB of requests and replies in flight of all clients; 0 for what the memory holds");
ABSL_FLAG(uint32_t, max_request_mib, 256, "MiB of one request, inflated if need be, up to 256");
ABSL_FLAG(bool, compression, true, "Accept requests in gzip or deflate");
ABSL_FLAG(uint32_t, max_call_tokens, 1 << 21,
          "Tokens of one call, summed over a plan's ops; 0 for no limit");
ABSL_FLAG(uint64_t, max_call_scores, uint64_t{1} << 36,
          "Queries times keys of one indexer call, summed over a plan's ops; 0 for no limit");
ABSL_FLAG(uint32_t, max_grace_seconds, 300, "The longest that a lease may outlast its connection");
ABSL_FLAG(uint16_t, keepalive_seconds, 30,
          "How often TCP clients are pinged; they have twice that to answer");
ABSL_FLAG(bool, merge, true, "Run calls that wait for the same experts as one batch");
ABSL_FLAG(uint32_t, merge_wait_us, 5000,
          "The longest that a short call is held back for other clients'");
ABSL_FLAG(uint32_t, merge_max_tokens, 256,
          "A call with more tokens runs alone, and takes turns with the short ones");
ABSL_FLAG(uint32_t, spin_us, 500, "How long the daemon and its clients poll before they sleep");
ABSL_FLAG(uint32_t, stop_seconds, 10, "How long a stop waits for calls in flight");
ABSL_FLAG(uint32_t, stuck_seconds, 300,
          "The daemon fails if a device makes no progress for so long; 0 for never");
ABSL_FLAG(uint32_t, expert_sample, 32,
          "Tokens per expert are counted in one call of so many; 0 for none");
ABSL_FLAG(std::string, log_format, "text", "text, or json for an object on each line");
ABSL_FLAG(std::string, log_level, "info", "debug, info, warning, error or off");
ABSL_FLAG(int, parent_fd, -1,
          "An inherited socket: the daemon reports its start there, and stops at its end of file");

namespace expertd::service {
namespace {

using absl::GetFlag;

uint64_t Mebibytes(const absl::Flag<uint32_t>& flag) { return uint64_t{GetFlag(flag)} << 20; }

std::optional<std::string> MonitorAddress(std::optional<uint16_t> port) {
  if (!port) return std::nullopt;
  const std::string host = GetFlag(FLAGS_monitor_host);
  const bool bare = absl::StrContains(host, ':') && !host.starts_with('[');
  return absl::StrCat(bare ? "[" + host + "]" : host, ":", *port);
}

// Returns the arguments that are no flags, the program's name first.
std::vector<char*> ReadCommandLine(int argc, char** argv) {
  absl::SetProgramUsageMessage("Serves Mixture-of-Experts ops over gRPC and shared memory.");
  absl::FlagsUsageConfig usage;
  usage.version_string = [] { return "expertd " EXPERTD_VERSION "\n"; };
  usage.contains_help_flags = [](absl::string_view file) {
    return absl::EndsWith(file, "flags.cc");
  };
  usage.normalize_filename = [](absl::string_view file) {
    return std::string(file.substr(file.rfind('/') + 1));
  };
  absl::SetFlagsUsageConfig(usage);
  return absl::ParseCommandLine(argc, argv);
}

LeaseLimits ReadLimits() {
  return {.each = {.bytes = Mebibytes(FLAGS_max_lease_mib),
                   .regions = GetFlag(FLAGS_max_lease_regions),
                   .calls = GetFlag(FLAGS_max_lease_calls),
                   .rings = GetFlag(FLAGS_max_lease_rings),
                   .plans = GetFlag(FLAGS_max_lease_plans)},
          .total = {.bytes = Mebibytes(FLAGS_max_total_mib),
                    .regions = GetFlag(FLAGS_max_total_regions),
                    .calls = GetFlag(FLAGS_max_total_calls),
                    .rings = GetFlag(FLAGS_max_total_rings),
                    .plans = GetFlag(FLAGS_max_total_plans),
                    .leases = GetFlag(FLAGS_max_total_leases),
                    .inline_bytes = Mebibytes(FLAGS_max_total_inline_mib)},
          .longest_grace = std::chrono::seconds(GetFlag(FLAGS_max_grace_seconds))};
}

absl::StatusOr<std::vector<ModelSource>> ReadSources() {
  std::vector<std::string> dirs = Given<FLAGS_model>(), names = Given<FLAGS_model_name>();
  std::erase(dirs, "");
  if (!dirs.empty() && !names.empty() && names.size() != dirs.size()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "there are ", dirs.size(), " of --model and ", names.size(),
        " of --model_name, but each needs its own; an empty one is the folder's name"));
  }
  names.resize(dirs.size());
  std::vector<ModelSource> sources;
  sources.reserve(dirs.size());
  for (size_t i = 0; i < dirs.size(); ++i) {
    EXPERTD_ASSIGN_OR_RETURN(std::filesystem::path folder, LocateModel(dirs[i]));
    sources.emplace_back(std::move(folder), names[i]);
  }
  for (const std::string& dir : Given<FLAGS_mtp_model>()) {
    if (dir.empty()) continue;
    EXPERTD_ASSIGN_OR_RETURN(std::filesystem::path folder, LocateModel(dir));
    sources.emplace_back(std::move(folder)).mtp = true;
  }
  return sources;
}

absl::StatusOr<WeightAccess::Scope> ReadMapWeights() {
  const std::string scope = GetFlag(FLAGS_map_weights);
  if (scope == "user") return WeightAccess::Scope::kUser;
  if (scope == "group") return WeightAccess::Scope::kGroup;
  if (scope == "off") return WeightAccess::Scope::kOff;
  return absl::InvalidArgumentError(
      absl::StrCat("--map_weights is ", Quoted(scope), ", but must be user, group or off"));
}

absl::Status ReadModels(LoaderOptions& models) {
  EXPERTD_ASSIGN_OR_RETURN(models.first, ReadSources());
  if (const std::string root = GetFlag(FLAGS_model_root); !root.empty()) {
    EXPERTD_ASSIGN_OR_RETURN(models.root, ModelRoot::Open(root));
  }
  ModelOptions& options = models.each;
  EXPERTD_ASSIGN_OR_RETURN(options.dtype, ParseModelDType(GetFlag(FLAGS_dtype)));
  EXPERTD_ASSIGN_OR_RETURN(options.quantize, ParseQuantize(GetFlag(FLAGS_quantize)));
  EXPERTD_ASSIGN_OR_RETURN(options.activations, ParseActivations(GetFlag(FLAGS_activations)));
  options.batch_invariant = GetFlag(FLAGS_batch_invariant);
  EXPERTD_ASSIGN_OR_RETURN(options.shard, ParseShard(GetFlag(FLAGS_shard)));
  EXPERTD_ASSIGN_OR_RETURN(options.budgets, ParseBudgets(AllItems<FLAGS_budget_mib>()));
  EXPERTD_ASSIGN_OR_RETURN(options.pins, ParsePins(AllItems<FLAGS_placement>()));
  EXPERTD_ASSIGN_OR_RETURN(options.ranks, ParseRanks(AllItems<FLAGS_ranks>()));
  options.reserve_tokens = GetFlag(FLAGS_reserve_tokens);
  const std::string stream = GetFlag(FLAGS_stream_tokens);
  if (stream == "off") options.stream_tokens = ops::kMaxTokens + 1;
  if (uint32_t tokens = 0; absl::SimpleAtoi(stream, &tokens))
    options.stream_tokens = std::max(tokens, 1U);

  ops::Checker check;
  check.Require(options.stream_tokens || stream == "auto", "--stream_tokens is ", Quoted(stream),
                ", but must be auto, off or a number");
  if (options.batch_invariant) {
    check.Require(options.stream_tokens.value_or(1) == 1, "--stream_tokens is ", stream,
                  ", but --batch_invariant fetches every miss");
    options.stream_tokens = 1;
  }
  check.Range("--reserve_tokens", options.reserve_tokens, 1, ops::kMaxTokens);
  check.Require(!models.first.empty() || models.root ||
                    (options.shard.count == 1 && options.budgets.empty() && options.pins.empty() &&
                     options.ranks.empty()),
                "--ranks, --shard, --budget_mib and --placement need --model or --model_root");
  check.Require(options.ranks.empty() || options.pins.empty(),
                "--ranks places every layer, so it takes no --placement");
  return check.status();
}

}  // namespace

absl::Status ParseFlags(int argc, char** argv, Flags& flags) {
  const std::set<std::string> repeated = NormaliseFlagNames(argc, argv);
  const std::vector<char*> rest = ReadCommandLine(argc, argv);
  const absl::Status logging = StartLog(GetFlag(FLAGS_log_level), GetFlag(FLAGS_log_format));
  const int parent = GetFlag(FLAGS_parent_fd);
  if (struct stat file = {};
      parent != -1 && (fstat(parent, &file) != 0 || !S_ISSOCK(file.st_mode))) {
    return absl::InvalidArgumentError(absl::StrCat("--parent_fd=", parent, " is not a socket"));
  }
  flags.parent_fd = parent;
  EXPERTD_RETURN_IF_ERROR(logging);
  if (rest.size() > 1) {
    return absl::InvalidArgumentError(absl::StrCat("unexpected argument ", Quoted(rest[1])));
  }
  for (const std::string& name : repeated) {
    if (std::ranges::count(kRepeatable, name) == 0)
      spdlog::warn("--{} is given more than once, and only the last counts", name);
  }
  ops::Checker check;
  check.Range("--max_request_mib", GetFlag(FLAGS_max_request_mib), 1, ops::kMaxMessageBytes >> 20);
  check.Range("--keepalive_seconds", GetFlag(FLAGS_keepalive_seconds), 3, 3600);
  check.Range("--spin_us", GetFlag(FLAGS_spin_us), 0, 100'000);
  check.Require(GetFlag(FLAGS_describe) || !GetFlag(FLAGS_routers_only),
                "--routers_only needs --describe");
  EXPERTD_RETURN_IF_ERROR(check.status());

  flags.describe = GetFlag(FLAGS_describe);
  flags.routers_only = GetFlag(FLAGS_routers_only);
  flags.states_placement = !Given<FLAGS_devices>().empty() || !Given<FLAGS_budget_mib>().empty() ||
                           !Given<FLAGS_placement>().empty() || !Given<FLAGS_ranks>().empty() ||
                           !Given<FLAGS_reserve_tokens>().empty();
  EXPERTD_RETURN_IF_ERROR(ReadModels(flags.models));
  EXPERTD_ASSIGN_OR_RETURN(flags.map_weights, ReadMapWeights());
  flags.models.each.mappable = flags.map_weights != WeightAccess::Scope::kOff;
  flags.devices = {.module_directory = GetFlag(FLAGS_module_dir),
                   .names = GetFlag(FLAGS_devices),
                   .cpu = {GetFlag(FLAGS_cpu_threads), GetFlag(FLAGS_cpu_isa)},
                   .cuda = {.max_isa = GetFlag(FLAGS_cuda_isa)}};
  flags.queue = {.merge = {.enabled = GetFlag(FLAGS_merge),
                           .max_wait = std::chrono::microseconds(GetFlag(FLAGS_merge_wait_us)),
                           .max_tokens = GetFlag(FLAGS_merge_max_tokens)},
                 .spin = std::chrono::microseconds(GetFlag(FLAGS_spin_us)),
                 .sample_every = GetFlag(FLAGS_expert_sample)};
  EXPERTD_ASSIGN_OR_RETURN(
      flags.server.tls,
      Tls::Read(GetFlag(FLAGS_tls_cert), GetFlag(FLAGS_tls_key), GetFlag(FLAGS_tls_client_ca)));
  flags.server.model_admins = AllItems<FLAGS_model_admins>();
  if (!flags.server.model_admins.empty() &&
      (flags.server.tls.client_ca.empty() || !flags.models.root)) {
    return absl::InvalidArgumentError("--model_admins needs --tls_client_ca and --model_root");
  }
  if (std::ranges::count(flags.server.model_admins, "") > 0) {
    return absl::InvalidArgumentError("--model_admins has an empty name");
  }
  flags.server.keepalive = std::chrono::seconds(GetFlag(FLAGS_keepalive_seconds));
  flags.server.compression = GetFlag(FLAGS_compression);
  flags.listen = {.addresses = AllItems<FLAGS_listen>(),
                  .beyond_loopback = GetFlag(FLAGS_insecure) || flags.server.tls.enabled(),
                  .group = GetFlag(FLAGS_socket_group)};
  flags.health_address = MonitorAddress(GetFlag(FLAGS_health_port));
  flags.metrics_address = MonitorAddress(GetFlag(FLAGS_metrics_port));
  flags.limits = ReadLimits();
  if (const std::optional<uint32_t> mib = GetFlag(FLAGS_max_lease_inline_mib))
    flags.lease_inline_bytes = uint64_t{*mib} << 20;
  flags.max_request_bytes = Mebibytes(FLAGS_max_request_mib);
  flags.max_call_tokens = GetFlag(FLAGS_max_call_tokens);
  flags.max_call_scores = GetFlag(FLAGS_max_call_scores);
  flags.indexer_scratch_bytes = Mebibytes(FLAGS_indexer_scratch_mib);
  flags.stop = std::chrono::seconds(GetFlag(FLAGS_stop_seconds));
  flags.stuck = std::chrono::seconds(GetFlag(FLAGS_stuck_seconds));
  return absl::OkStatus();
}

}  // namespace expertd::service
