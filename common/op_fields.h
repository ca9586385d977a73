// What op_table.h is written in: fields, the modifiers of a field, and lists of fields.

#ifndef EXPERTD_COMMON_OP_FIELDS_H_
#define EXPERTD_COMMON_OP_FIELDS_H_

#include <cstdint>

namespace expertd::op_table {

// How much of an output its op writes.
enum class Written { kWhole, kUnlessFailed, kInPart };

// What holds for a field that has no modifier.
struct PlainField {
  static constexpr bool kOptional = false;
  static constexpr bool kInterpreted = false;
  static constexpr uint8_t kEmptyFill = 0;
  static constexpr Written HowWritten(const auto& /*args*/) { return Written::kWhole; }
};

// Declares the type `name`, which reaches the field of that name in a kernel's argument struct, in
// the client's, and in a Protobuf message. A struct that lacks the field does not compile.
#define EXPERTD_FIELD(name)                                                   \
  struct name : PlainField {                                                  \
    static constexpr const char* kName = #name;                               \
    static auto& InKernel(auto& args) { return args.name; }                   \
    static auto& InClient(auto& args) { return args.name; }                   \
    static bool Has(const auto& message) { return message.has_##name(); }     \
    static decltype(auto) Get(const auto& message) { return message.name(); } \
    static auto* Mutable(auto& message) { return message.mutable_##name(); }  \
    static void Set(auto& message, auto value) {                              \
      message.set_##name(static_cast<decltype(message.name())>(value));       \
    }                                                                         \
  }

// Any field that the client's arguments keep in their `translation`.
template <typename Field>
struct InTranslation : Field {
  static auto& InClient(auto& args) { return Field::InClient(args.translation); }
};

// An output that is computed only if the request has it.
template <typename Field>
struct Optional : Field {
  static constexpr bool kOptional = true;
};

// An output of which a call that fails may leave part unwritten.
template <typename Field>
struct UnlessFailed : Field {
  static constexpr Written HowWritten(const auto& /*args*/) { return Written::kUnlessFailed; }
};

// An output of which the rest keeps what it held.
template <typename Field>
struct InPart : Field {
  static constexpr Written HowWritten(const auto& /*args*/) { return Written::kInPart; }
};

// The same, unless the op's scalar `clean` is set.
template <typename Field>
struct InPartUnlessClean : Field {
  static constexpr Written HowWritten(const auto& args) {
    return args.clean ? Written::kUnlessFailed : Written::kInPart;
  }
};

// An output that a call without tokens fills with -1, and not with 0.
template <typename Field>
struct MinusOneIfEmpty : Field {
  static constexpr uint8_t kEmptyFill = 0xff;
};

// A scalar that is `optional` in its message, and the value that a kernel gets without it.
template <typename Field, auto kValue>
struct Default : Field {
  static constexpr auto kDefault = kValue;
};

// A scalar that the kernel's struct does not have under this name and type. The op's handler
// interprets it.
template <typename Field>
struct Interpreted : Field {
  static constexpr bool kInterpreted = true;
};

template <typename... Fields>
struct List {};

// Calls `visit` with a value of each field's type, in order.
template <typename... Fields>
void ForEach(List<Fields...>, [[maybe_unused]] const auto& visit) {
  (visit(Fields()), ...);
}

// What an op does with its field `cache`, the indexer's, which is used in place.
enum class Cache { kNone, kRead, kStoresKeys };  // The keys that it stores are its input `k`.

// How an op names the experts that it runs on: by its field `layer`, or by its field `experts`,
// which is a layer or a handle.
enum class Weights { kNone, kLayer, kLayerOrHandle };

// The base of the table's entries, each of which replaces what it has. An op that is a step also
// has `TokenRows`: the tensor whose first dimension counts the tokens.
struct Op {
  static constexpr Cache kCache = Cache::kNone;
  static constexpr Weights kWeights = Weights::kNone;
  using Inputs = List<>;
  using InternalInputs = List<>;  // In no request: only the daemon's own steps have them.
  using Outputs = List<>;         // In the request, and in the response if they have no region.
  using Scalars = List<>;
  // About how many a step takes for each token, apart from scoring keys.
  static double MultiplyAdds(const auto& /*args*/) { return 0; }
};

}  // namespace expertd::op_table

#endif  // EXPERTD_COMMON_OP_FIELDS_H_
