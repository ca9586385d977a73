// The client's op calls, encoded as common/op_table.h describes them.

#include "client/cpp/base/macros.h"
#include "client/cpp/mapped/mapped_ops.h"
#include "client/cpp/ops/op_call.h"
#include "client/cpp/shards/sharded_layer.h"
#include "client/cpp/transport/connection.h"
#include "client/cpp/wire/wire.h"
#include "common/op_table.h"
#include "expertd/client.h"

namespace expertd {
inline namespace api {
namespace {

absl::Status EncodeCache(const IndexerCache& cache, v1::IndexerCache* message) {
  if (!cache.blocks.region) {
    return absl::InvalidArgumentError(
        "cache is not in a region, but it is used in place and must be");
  }
  message->set_format(static_cast<v1::DType>(cache.format));
  message->set_preshuffled(cache.preshuffled);
  if (cache.blocks.dtype == DType::kAbsent) return absl::OkStatus();  // The daemon refuses it.
  return Describe({{"blocks", cache.blocks, message->mutable_blocks()}});
}

// Returns the layer that the arguments name, or null if they have a handle.
template <op_table::Weights kWeights>
const LayerRef* EncodeWeights(const auto& args, auto& request) {
  const LayerRef* layer = nullptr;
  if constexpr (kWeights == op_table::Weights::kLayer) {
    layer = &args.layer;
  } else {
    layer = std::get_if<LayerRef>(&args.experts);
    if (layer == nullptr) request.set_handle(std::get<uint64_t>(args.experts));
  }
  if (layer != nullptr) Encode(*layer, request.mutable_layer());
  return layer;
}

template <typename... Outputs>
OpReply ReplyIn(const auto& response, op_table::List<Outputs...>) {
  return {&response.report(), {&Outputs::Get(response)...}};
}

template <typename... Outputs>
bool WrittenInPart([[maybe_unused]] const auto& args, op_table::List<Outputs...>) {
  return ((Outputs::HowWritten(args) == op_table::Written::kInPart) || ...);
}

// kAddRequest and kResponse are the op's accessors in v1::OpRequest and v1::OpResponse.
template <typename Op, auto kAddRequest, auto kResponse, typename Args>
Client::Result RunOp(const Client& client, Connection* connection, ShardSet* shard_set,
                     const Args& args, const CallOptions& options) {
  if constexpr (requires { RunSharded(*shard_set, args, options); }) {
    if (shard_set != nullptr && !options.stream) return RunSharded(*shard_set, args, options);
  }
  OpCall call(client, options);
  auto& request = *(call.op().*kAddRequest)();
  if constexpr (Op::kWeights != op_table::Weights::kNone) {
    const LayerRef* const layer = EncodeWeights<Op::kWeights>(args, request);
    if (connection != nullptr && layer != nullptr && layer->fingerprint.empty())
      EXPERTD_CLIENT_TRY(connection->LearnModelName(layer->model, options.timeout));
    if (layer != nullptr && call.MayBeMapped()) {
      EXPERTD_CLIENT_TRY(call.CheckEarlierCalls());
      Mapped<Args> op(args);
      bool mapped = false;
      EXPERTD_CLIENT_ASSIGN(mapped,
                            connection->stream_channels().LaunchMapped(*layer, op, options));
      if (mapped) return CallReport();
    }
  }
  if constexpr (Op::kCache == op_table::Cache::kStoresKeys) {
    if (!args.cache.blocks.region && args.cache.blocks.cuda && call.MayBeMapped()) {
      EXPERTD_CLIENT_TRY(call.CheckEarlierCalls());
      EXPERTD_CLIENT_TRY(connection->stream_channels().LaunchIndexer(&args, options));
      return CallReport();
    }
  }
  if constexpr (Op::kCache != op_table::Cache::kNone) {
    EXPERTD_CLIENT_TRY(EncodeCache(args.cache, request.mutable_cache()));
  }
  ForEach(typename Op::Scalars(), [&](auto field) { field.Set(request, field.InClient(args)); });
  using Outputs = typename Op::Outputs;
  const auto inputs = AddTensors(typename Op::Inputs(), args, request);
  const auto outputs = AddTensors(Outputs(), args, request);
  const auto find_reply = [](const v1::OpResponse& response) {
    return ReplyIn((response.*kResponse)(), Outputs());
  };
  return call.Run(request, {inputs, outputs, WrittenInPart(args, Outputs()), find_reply});
}

}  // namespace

#define EXPERTD_METHOD(Name, name, Response)                                              \
  Client::Result Client::Name(const Name##Args& args, const CallOptions& options) const { \
    return RunOp<op_table::Name, &v1::OpRequest::mutable_##name, &v1::OpResponse::name>(  \
        *this, connection_.get(), shard_set_.get(), args, options);                       \
  }
EXPERTD_OP_RPCS(EXPERTD_METHOD)
#undef EXPERTD_METHOD

}  // namespace api
}  // namespace expertd
