// Reads a request into a kernel's arguments, as common/op_table.h describes them.

#ifndef EXPERTD_SERVICE_HANDLERS_OPS_DECODER_H_
#define EXPERTD_SERVICE_HANDLERS_OPS_DECODER_H_

#include "common/op_table.h"
#include "service/handlers/handlers.h"

namespace expertd::service {

template <typename Request>
struct TableEntry;
#define EXPERTD_ENTRY(Name, name, Response) \
  template <>                               \
  struct TableEntry<v1::Name##Request> : op_table::Name {};
EXPERTD_OP_RPCS(EXPERTD_ENTRY)
#undef EXPERTD_ENTRY

// It leaves two things to the op's Decode function: the scalars that are Interpreted, and the dtype
// and shape that each output has by default. Faults go to check().
template <typename Request, typename Response, typename Args>
class Decoder {
  using Op = TableEntry<Request>;

 public:
  // Decodes the scalars, the cache and the inputs.
  Decoder(const Request& request, Response& response, Args& args, Call& call)
      : request_(request), response_(response), args_(args), tensors_(call.tensors()) {
    ForEach(typename Op::Scalars(), [&](auto field) { Scalar(field); });
    if constexpr (Op::kCache != op_table::Cache::kNone) {
      tensors_.Cache(request.cache(), args.cache, Op::kCache);
    }
    ForEach(typename Op::Inputs(), [&](auto field) {
      tensors_.Input(field.kName, field.Get(request), field.InKernel(args));
    });
  }

  // `view` is one of the outputs in the arguments.
  void Output(ExpertdTensor& view, Tensors::Defaults defaults) {
    ForEach(typename Op::Outputs(), [&](auto field) {
      if (&field.InKernel(args_) != &view || (field.kOptional && !field.Has(request_))) return;
      const auto reply = [&] { return field.Mutable(response_); };
      tensors_.Output(field.kName, field.Get(request_), view, defaults, reply,
                      field.HowWritten(args_));
    });
  }

  ops::Checker& check() { return tensors_.check(); }

 private:
  template <typename Field>
  void Scalar(Field) {
    if constexpr (!Field::kInterpreted) {
      Field::InKernel(args_) = {Field::Get(request_)};  // The braces refuse to narrow it.
      if constexpr (requires { Field::kDefault; }) {
        if (!Field::Has(request_)) Field::InKernel(args_) = Field::kDefault;
      }
    }
  }

  const Request& request_;
  Response& response_;
  Args& args_;
  Tensors& tensors_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_HANDLERS_OPS_DECODER_H_
