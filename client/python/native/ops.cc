// Binds each op as common/op_table.h describes it. An op takes a tuple of inputs, a tuple of
// outputs, the call's options and then its scalars, and returns Call::unstaged(): 0 if it ran.
// A cache comes first among the inputs.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <array>
#include <type_traits>

#include "client/python/native/call.h"
#include "client/python/native/support.h"
#include "common/op_table.h"

namespace expertd::python {
namespace {

using op_table::List;

// Makes an op's arguments from the scalars that Python passes ahead of the table's: those that
// describe its cache or name its weights.
template <typename Op, typename Args>
struct Leading {
  static Args Make() { return {}; }
};

template <typename Op, typename Args>
  requires(Op::kCache != op_table::Cache::kNone)
struct Leading<Op, Args> {
  static Args Make(int format, bool preshuffled) {
    return {.cache = {{}, DType{format}, preshuffled}};
  }
};

template <typename Op, typename Args>
  requires(Op::kWeights == op_table::Weights::kLayerOrHandle)
struct Leading<Op, Args> {
  // Runs a model's layer if there is no `handle`.
  static Args Make(std::optional<uint64_t> handle, std::string model, int64_t layer, int64_t shard,
                   int64_t shards) {
    if (handle) return {.experts = *handle};
    return {.experts = LayerRefOf(std::move(model), layer, shard, shards)};
  }
};

template <typename Op, typename Args>
  requires(Op::kWeights == op_table::Weights::kLayer)
struct Leading<Op, Args> {
  static Args Make(std::string model, int64_t layer, int64_t shard, int64_t shards) {
    return {.layer = LayerRefOf(std::move(model), layer, shard, shards)};
  }
};

struct CacheBlocks {
  static constexpr const char* kName = "cache";
  static Tensor& InClient(auto& args) { return args.cache.blocks; }
};

template <typename... Leaders, typename... Tensors>
auto FieldsOf(List<Tensors...>, [[maybe_unused]] auto& args) {
  return std::array<Call::Field, sizeof...(Leaders) + sizeof...(Tensors)>{
      Call::Field{Leaders::kName, Leaders::InClient(args)}...,
      Call::Field{Tensors::kName, Tensors::InClient(args)}...};
}

template <typename Op, typename Args>
void BindTensors(Call& call, nb::handle inputs, nb::handle outputs, Args& args) {
  constexpr bool kHasCache = Op::kCache != op_table::Cache::kNone;
  if constexpr (kHasCache) {
    call.Bind(inputs, Access::kRead, FieldsOf<CacheBlocks>(typename Op::Inputs(), args));
  } else {
    call.Bind(inputs, Access::kRead, FieldsOf(typename Op::Inputs(), args));
  }
  call.Bind(outputs, Access::kWrite, FieldsOf(typename Op::Outputs(), args));
  if constexpr (kHasCache) {
    if (args.cache.blocks.region) return;
    if (Op::kCache == op_table::Cache::kStoresKeys && args.cache.blocks.cuda)
      return call.UseCacheInPlace();
    Check(absl::InvalidArgumentError(
        "cache is not in a region of this client, but it is used in place and must be: make it "
        "with Client.indexer_cache, or over a Unix socket with Client.empty"));
  }
}

template <typename Field, typename Args>
using ScalarType = std::remove_reference_t<decltype(Field::InClient(std::declval<Args&>()))>;

// Python passes an enumeration as its number.
template <typename Scalar>
using Passed = std::conditional_t<std::is_enum_v<Scalar>, int, Scalar>;

// The function for nanobind to call. The parameters only supply types.
template <typename Op, auto kMethod, typename Args, typename... Leaders, typename... Scalars>
auto Binding(Args (* /*make*/)(Leaders...), List<Scalars...>) {
  return [](const Session& session, nb::handle inputs, nb::handle outputs, const nb::dict& options,
            Leaders... leaders, Passed<ScalarType<Scalars, Args>>... scalars) {
    Args args = Leading<Op, Args>::Make(std::move(leaders)...);
    ((Scalars::InClient(args) = static_cast<ScalarType<Scalars, Args>>(scalars)), ...);
    Call call(session, /*borrow_host=*/!session.local());
    BindTensors<Op>(call, inputs, outputs, args);
    return call.RunOp(options, [&](const CallOptions& parsed) {
      return (session.client().*kMethod)(args, parsed);
    });
  };
}

// The tensors are in host memory.
Experts LoadExperts(const Session& session, nb::handle tensors, int kind,
                    std::optional<float> limit, std::optional<float> alpha,
                    std::optional<float> beta, std::optional<float> linear_beta, int layout,
                    std::string device, int64_t first_expert, int64_t global_experts, int format,
                    int dtype, int64_t group_size, std::optional<double> timeout) {
  LoadExpertsArgs args = {.activation = {ActivationKind{kind}, limit, alpha, beta, linear_beta},
                          .layout = GateLayout{layout},
                          .device = std::move(device),
                          .first_expert = first_expert,
                          .global_experts = global_experts,
                          .format = WeightFormat{format},
                          .dtype = DType{dtype},
                          .group_size = group_size};
  Call call(session, /*borrow_host=*/true);
  call.Bind(tensors, Access::kRead, FieldsOf(op_table::ExpertTensors(), args));
  if (call.unstaged() != 0) throw nb::type_error("the weights must be in host memory");
  const Timeout limit_of_call = TimeoutOf(nb::cast(timeout));
  absl::StatusOr<Experts> experts;
  call.Run([&] {
    experts = session.client().LoadExperts(args, limit_of_call);
    return experts.status();
  });
  return *std::move(experts);
}

}  // namespace

void DefineOps(nb::class_<Session>& session) {
#define EXPERTD_BIND(Name, name, Response)                   \
  session.def(#name, Binding<op_table::Name, &Client::Name>( \
                         Leading<op_table::Name, Name##Args>::Make, op_table::Name::Scalars()));
  EXPERTD_OP_RPCS(EXPERTD_BIND)
#undef EXPERTD_BIND
  session.def("load_experts", LoadExperts);
}

}  // namespace expertd::python
