// A request is checked and run, on a region whose contents are the rest of the input.

#include <cstring>
#include <future>

#include "absl/strings/str_replace.h"
#include "service/handlers/session.h"
#include "tests/fuzz/daemon.h"
#include "tests/fuzz/target.h"

namespace expertd::fuzz {
namespace {

constexpr uint64_t kRegionBytes = 16 << 10;

class Blocking final : service::Session {
 public:
  explicit Blocking(Served& served) : Session(served.daemon, served.lease) {
    v1::CreateRegionRequest request;
    request.set_bytes(kRegionBytes);
    v1::CreateRegionResponse response;
    Handle(request, response, daemon(), lease()).IgnoreError();
    region = response.region();
    memory = lease()
                 .Find<service::Region>("region", region)
                 .value()
                 ->Locate("", 0, kRegionBytes)
                 .value();
  }

  bool Call(const std::string& request) {
    answered_ = {};
    std::future<bool> answer = answered_.get_future();
    Execute(request);
    return answer.get();
  }

  uint64_t region;
  char* memory;

 private:
  void Answer(const v1::ExecuteResponse& response) override {
    std::promise<bool>(std::move(answered_)).set_value(response.code() == 0);
  }

  std::promise<bool> answered_;
};

// No fuzzer would guess a handle, so 0 stands for the region's.
void NameRegion(google::protobuf::Message& message, uint64_t region) {
  if (auto* const place = google::protobuf::DynamicCastToGenerated<v1::RegionOffset>(&message)) {
    if (place->region() == 0) place->set_region(region);
    return;
  }
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  for (const google::protobuf::FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr || field->is_repeated()) continue;
    NameRegion(*message.GetReflection()->MutableMessage(&message, field), region);
  }
}

}  // namespace

// An input is two bytes for the request's length, the request, and a pattern for the region.
std::vector<std::string> Seeds() {
  const char* const ops[] = {
      "topk_softmax {k: 2 logits {F32 [2,8] strides: [9,1] @0} topk_ids {I32 [2,2] @512}}",
      "route {k: 2 n_group: 4 topk_group: 2 scoring: 1 logits {BF16 [2,8] @0} bias {F32 [8] @64}}",
      "moe_align_block_size {num_experts: 4 block_size: 2 topk_ids {I32 [2,2] @0}}",
      "moe_permute {num_experts: 4 x {BF16 [2,8] @0} topk_ids {I32 [2,2] @64}}",
      "moe_unpermute {permuted {F32 [4,8] @0} topk_weights {F32 [2,2] @256} inv_permuted_idx {I32 "
      "[2,2] @512}}",
      "moe_sum {x {dtype: 1 shape: [1,1,1] data: 'abcd'} out {F32 [1,1] @0} options {report: "
      "true}}",
      "fused_moe {layer {layer: 1} x {BF16 [2,64] @0} topk_weights {F32 [2,2] @256} topk_ids {I32 "
      "[2,2] @512} out {F32 [2,64] @1024}}",
      "moe_layer {layer {layer: 1} x {BF16 [2,64] @0}}",
      "per_token_group_quant {x {F32 [2,128] @0}}",
      "indexer_k_quant_and_cache {CACHE k {F32 [1,128] @0} slot_mapping {I32 [1] @1024}}",
      "gather_indexer_k_quant_cache {CACHE TABLE cu_seq_lens {dtype: 4 shape: [2] data: "
      "'\\0\\0\\0\\0\\1\\0\\0\\0'} keys {shape: [1,128]}}",
      "fp8_mqa_logits {q {FP8 [1,32,128] @0} keys {FP8 [4,128] @0} key_scales {F32 [4] @0} weights "
      "{F32 [1,32] @0} row_starts {I32 [1] @0} row_ends {I32 [1] @4}}",
      "fp8_paged_mqa_logits {CACHE TABLE q {FP8 [1,1,32,128] @0} weights {F32 [1,32] @0} seq_lens "
      "{I32 [1] @0} logits {shape: [1,4]}}",
      "top_k_per_row_prefill {top_k: 2 logits {F32 [1,8] @0} row_ends {I32 [1] @64}}",
      "top_k_per_row_decode {top_k: 2 logits {F32 [1,8] @0} seq_lens {I32 [1] @64}}",
      "indexer_select {CACHE TABLE top_k: 2 q {BF16 [1,32,128] @0} weights {F32 [1,32] @0} "
      "cu_seq_lens {dtype: 4 shape: [2] data: '\\0\\0\\0\\0\\1\\0\\0\\0'} seq_lens {dtype: 4 "
      "shape: [1] data: '\\3\\0\\0\\0'}}"};
  std::vector<std::string> seeds;
  for (const std::string op : ops) {
    const std::string whole =
        absl::StrReplaceAll(op, {{"CACHE", "cache {blocks {U8 [2,4,132] @8192}}"},
                                 {"TABLE", "block_table {I32 [1,2] @2048}"}});
    std::string text = absl::StrReplaceAll(whole, {{"F32", "dtype: 1 shape:"},
                                                   {"BF16", "dtype: 3 shape:"},
                                                   {"I32", "dtype: 4 shape:"},
                                                   {"U8", "dtype: 7 shape:"},
                                                   {"FP8", "dtype: 9 shape:"}});
    for (size_t at = 0; (at = text.find('@')) != std::string::npos;) {
      text.insert(text.find('}', at), "}").replace(at, 1, "region {offset: ");
    }
    const std::string request = Request("op {" + text + "}");
    seeds.push_back(
        std::string{static_cast<char>(request.size()), static_cast<char>(request.size() >> 8)} +
        request + std::string(16, 0));
  }
  return seeds;
}

bool Feed(std::string_view input) {
  static auto* const session = new Blocking(TheDaemon());
  uint16_t length = 0;
  if (input.size() < sizeof length) return false;
  std::memcpy(&length, input.data(), sizeof length);
  const std::string_view bytes = input.substr(sizeof length, length);
  const std::string_view pattern = input.substr(sizeof length + bytes.size());
  for (size_t at = 0; at < kRegionBytes && !pattern.empty(); at += pattern.size()) {
    pattern.copy(session->memory + at, kRegionBytes - at);
  }
  v1::ExecuteRequest request;
  if (!request.ParseFromArray(bytes.data(), bytes.size())) return session->Call(std::string(bytes));
  NameRegion(request, session->region);
  return session->Call(request.SerializeAsString());
}

}  // namespace expertd::fuzz
