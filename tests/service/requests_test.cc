// What the daemon makes of requests, good and bad, as any gRPC client sends them.

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "tests/service/harness.h"
#include "tests/support/checkpoint.h"

namespace expertd::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

// One daemon for all, with a model whose layer 0 is dense and a region of 4096 bytes.
class Requests : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    const TempDir model;
    WriteCheckpoint(model.path(), DeepseekV3());
    daemon = std::make_unique<TestDaemon>(LaunchOptions{
        .devices = "cpu,mock:0", .model = model.path(), .flags = {"--model_name=tiny"}});
  }
  static void TearDownTestSuite() { daemon.reset(); }

  // In `request`, @N is offset N of the region, and $W the weights.
  absl::StatusOr<std::string> Rpc(const std::string& method, const std::string& request,
                                  const RpcOptions& options = {}) const {
    return daemon->Rpc(method,
                       absl::StrReplaceAll(
                           request, {{"@", absl::StrCat("region: ", region.id(), " offset: ")},
                                     {"$W", absl::StrCat(experts.handle())},
                                     {"$LOGITS", "k: 1 logits {dtype: 1 shape: [2,4] region {" +
                                                     absl::StrCat("region: ", region.id(), "}}")}}),
                       options);
  }

  struct Refusal {
    std::string request;
    std::string message;
    Code code = Code::kInvalidArgument;
  };

  void ExpectRefused(const std::string& method, const std::vector<Refusal>& refusals) const {
    for (const Refusal& refusal : refusals) {
      SCOPED_TRACE(method + " " + refusal.request.substr(0, 300));
      EXPECT_THAT(Rpc(method, refusal.request), StatusIs(refusal.code, HasSubstr(refusal.message)));
      EXPECT_OK(daemon->GoodCall());
    }
  }

  static inline std::unique_ptr<TestDaemon> daemon;
  const Region region = Must(daemon->client.CreateRegion({.bytes = 4096}));
  const Experts experts = Must(LoadOnes(daemon->client));
};

TEST_F(Requests, BadIndexerRequestsAreRefused) {
  const std::string blocks = "blocks {dtype: 7 shape: [2,2,132] region {@0}}";
  const std::string cache = "cache {" + blocks + "} ";
  const std::string key = "k {dtype: 1 shape: [1,128] region {@1024}} ";
  const std::string logits = "logits {dtype: 1 shape: [1,4] region {@0}} ";
  const std::string ends = "row_ends {dtype: 4 shape: [1] region {@16}} ";
  ExpectRefused("PerTokenGroupQuant", {{"", "x is missing"}, {"group_size: 0", "group_size is 0"}});
  ExpectRefused(
      "IndexerKQuantAndCache",
      {{"", "cache is missing"},
       {"cache {blocks {dtype: 7 shape: [1,1,132] data: 'x'}}", "cache is not in a region"},
       {"cache {format: 99 " + blocks + "}", "the cache has the unknown format 99"},
       {"cache {format: 4 " + blocks + "}", "the cache's format is i32"},
       {cache + key + "slot_mapping {dtype: 4 shape: [1] region {@8}}", "overlaps slot_mapping"}});
  ExpectRefused("GatherIndexerKQuantCache", {{cache, "keys needs a shape"}});
  ExpectRefused("Fp8MqaLogits", {{"", "q is missing"}});
  ExpectRefused("Fp8PagedMqaLogits", {{cache, "q is missing"}});
  ExpectRefused("TopKPerRowPrefill",
                {{logits + ends + "top_k: 8193", "top_k is 8193, but must be from 1 to 8192"},
                 {logits + ends + "top_k: 2 indices {shape: [1,3]}", "but top_k is 2"},
                 {logits + "top_k: 2", "row_ends is missing"}});
  ExpectRefused("TopKPerRowDecode", {{logits + "top_k: 2", "seq_lens is missing"}});
  ExpectRefused("IndexerSelect", {{cache + "top_k: 1", "q is missing"}});
}

TEST_F(Requests, BadInputTensorsAreRefused) {
  const auto logits = [](const std::string& fields) { return "k: 1 logits {" + fields + "}"; };
  ExpectRefused(
      "TopkSoftmax",
      {{"k: 1", "logits is missing"},
       {logits("shape: [1,4] region {@0}"), "logits has no dtype"},
       {logits("dtype: 99 shape: [1,4] region {@0}"), "logits has the unknown dtype 99"},
       {logits("dtype: DTYPE_I32 shape: [1,4] region {@0}"), "logits is i32"},
       {logits("dtype: 1 region {@0}"), "logits has 0 dimensions"},
       {logits("dtype: 1 shape: [1,1,1,1,4] region {@0}"), "logits has 5 dimensions"},
       {logits("dtype: 1 shape: [4] region {@0}"), "logits has shape [4]"},
       {logits("dtype: 1 shape: [-1,4] region {@0}"), "negative size"},
       {logits("dtype: 1 shape: [2,4] strides: [1] region {@0}"), "logits has 1 strides"},
       {logits("dtype: 1 shape: [2,4] strides: [-4,1] region {@64}"), "negative"},
       {logits("dtype: 1 shape: [2,4] strides: [8,2] region {@0}"), "last stride of 2"},
       {logits("dtype: 1 shape: [4294967296,4294967296] region {@0}"), "overflow"},
       {logits("dtype: 1 shape: [5,4] strides: [1152921504606846976,1] region {@0}"), "overflow"},
       {logits("dtype: 1 shape: [1,4] region {@18446744073709551608}"), "its region has 4096"},
       {logits("dtype: 1 shape: [1,4] region {@2}"), "offset 2, which is not a multiple"},
       {logits("dtype: 1 shape: [1,4]"), "neither a region nor data"},
       {logits("dtype: 1 shape: [1,1] data: 'abc'"), "3 bytes of data, but needs 4"},
       {logits("dtype: 1 shape: [1,1] data: 'abcde'"), "5 bytes of data, but needs 4"},
       {logits("dtype: 1 shape: [2,1] strides: [2,1] data: 'abcdefgh'"), "but needs 12"},
       {logits("dtype: 1 shape: [1048577,4] strides: [0,1] region {@0}"), "limit is 1048576"},
       {logits("dtype: 1 shape: [1,4] region {region: 0}"), "no region 0", Code::kNotFound}});
}

TEST_F(Requests, BadOutputTensorsAreRefused) {
  ExpectRefused(
      "TopkSoftmax",
      {{"$LOGITS topk_ids {dtype: -1}", "topk_ids has the unknown dtype -1"},
       {"$LOGITS topk_ids {dtype: DTYPE_F32}", "topk_ids is f32"},
       {"$LOGITS topk_ids {shape: [3,1]}", "topk_ids has shape [3,1]"},
       {"$LOGITS topk_weights {shape: [2,2]}", "2 columns, but k is 1"},
       {"$LOGITS topk_ids {data: 'abcdefgh'}", "topk_ids is an output, but has data"},
       {"$LOGITS topk_ids {strides: [2,1]}", "need a region"},
       {"$LOGITS topk_ids {region {@4092}}", "topk_ids spans 8 bytes at offset 4092"},
       {"$LOGITS topk_ids {region {@28}}", "overlaps logits"},
       {"$LOGITS topk_ids {region {@64}} topk_weights {region {@68}}", "overlaps topk_ids"},
       {"$LOGITS topk_ids {strides: [4,1] region {@12}}", "overlaps logits"},
       {"$LOGITS topk_ids {strides: [0,1] region {@64}}", "rows must not overlap"},
       {"k: 64 logits {dtype: 1 shape: [1048576,64] strides: [0,1] region {@0}}",
        "give it a region", Code::kResourceExhausted}});
}

TEST_F(Requests, BadOptionsAreRefused) {
  ExpectRefused("Route",
                {{"k: 4294967297", "k is 4294967297"},
                 {"$LOGITS scoring: 9", "scoring is 9"},
                 {"$LOGITS bias_mode: 2", "bias_mode is 2"},
                 {"$LOGITS group_scoring: -1", "group_scoring is -1"},
                 {"$LOGITS n_group: 4294967298 topk_group: 1", "n_group is 4294967298"},
                 {"$LOGITS scale: nan", "scale is nan"},
                 {"$LOGITS options {device: 'cuda:9'}", "has cpu, mock:0", Code::kNotFound},
                 {"$LOGITS options {device: '\\n" + std::string(1 << 20, 'x') + "'}",
                  "no device \"\\nxxx", Code::kNotFound}});
  const std::string ids = "topk_ids {dtype: DTYPE_I32 shape: [2,1] region {@0}} ";
  ExpectRefused(
      "MoeAlignBlockSize",
      {{ids + "num_experts: 4", "block_size is 0"},
       {ids + "num_experts: 4 block_size: 2 sorted_token_ids {shape: 9223372036854775807}",
        "sorted_token_ids"}});
  const std::string rows = ids + "x {dtype: 1 shape: [2,4] region {@0}} ";
  ExpectRefused("MoePermute",
                {{rows + "num_experts: 9223372036854775807", "num_experts is"},
                 {rows + "num_experts: 4 expert_first_token_offset {shape: 3}", "need 5"}});
  ExpectRefused("MoeUnpermute", {{"", "is missing"}});
  ExpectRefused("MoeSum", {{"", "x is missing"}});
}

TEST_F(Requests, BadWeightsAreRefused) {
  const std::string slots =
      "x {dtype: DTYPE_BF16 shape: [1,16] region {@0}} topk_weights {dtype: 1 shape: [1,1] "
      "region {@0}} topk_ids {dtype: DTYPE_I32 shape: [1,1] data: '\\7\\0\\0\\0'} ";
  ExpectRefused(
      "FusedMoe",
      {{slots, "give a handle or a layer"},
       {slots + "handle: $W", "topk_ids[0,0] is 7"},
       {slots + "handle: $W options {device: 'mock:0'}", "the weights are on cpu"},
       {slots + "layer {layer: 1}", "x has shape [1,16]"},
       {slots + absl::StrCat("handle: ", region.id()), "no weights handle", Code::kNotFound}});
  ExpectRefused("MoeLayer", {{"layer {layer: 0}", "layer 0 of \"tiny\"", Code::kNotFound},
                             {"layer {model: 'big' layer: 1}", "no model \"big\"", Code::kNotFound},
                             {"layer {layer: 1}", "x is missing"}});
  const std::string w13 = "w13 {dtype: DTYPE_BF16 shape: [1,16,16] region {@0}} ";
  const std::string both = w13 + "w2 {dtype: DTYPE_BF16 shape: [1,16,8] region {@0}} ";
  const std::string fp8 =
      "format: WEIGHT_FORMAT_FP8 w13 {dtype: DTYPE_U8 shape: [1,16,16] region {@0}} "
      "w2 {dtype: DTYPE_U8 shape: [1,16,8] region {@0}} "
      "w13_scale {dtype: DTYPE_F32 shape: [1] region {@0}} ";
  ExpectRefused(
      "LoadExperts",
      {{w13, "w2 is missing"},
       {w13 + "w2 {dtype: DTYPE_BF16 shape: [1,16,4] region {@0}}", "w2 has shape"},
       {w13 + "w2 {dtype: DTYPE_BF16 shape: [1,16,8] region {@4000}}", "w2 spans"},
       {both + "layout: 4", "layout is 4"},
       {both + "activation {kind: 70}", "activation is 70"},
       {both + "activation {alpha: 2}", "alpha"},
       {both + "first_expert: 9223372036854775807", "first_expert"},
       {both + "format: 99", "format is 99"},
       {both + "dtype: 99", "dtype is 99"},
       {both + "dtype: DTYPE_F16", "w13 is bf16, but must be f16"},
       {both + "group_size: -1", "group_size is -1"},
       {fp8, "w2_scale is missing"},
       {fp8 + "w2_scale {dtype: DTYPE_F32 shape: [1,16] region {@4092}}", "w2_scale spans"},
       {fp8 + "w2_scale {dtype: DTYPE_F32 shape: [1,0] region {@0}}", "w2_scale has shape"},
       {both + "device: 'gpu'", "no device \"gpu\"", Code::kNotFound}});
  ExpectRefused("ReleaseExperts", {{"handle: 0", "no weights handle 0", Code::kNotFound}});
}

TEST_F(Requests, BadRegionRequestsAreRefused) {
  ExpectRefused("CreateRegion",
                {{"", "bytes is 0"},
                 {"bytes: 1125899906842624", "is available", Code::kResourceExhausted},
                 {"bytes: 18446744073709551615", "is available", Code::kResourceExhausted},
                 {"bytes: 268435457 device: 'mock:0'", "mock:0 has", Code::kResourceExhausted},
                 {"bytes: 1 device: 'cuda:9'", "no device", Code::kNotFound}});
  ExpectRefused("WriteRegion", {{"to {@4095} data: 'ab'", "2 bytes at offset 4095"}});
  ExpectRefused("ReadRegion", {{"from {@8} bytes: 18446744073709551615", "its region has 4096"}});
  ExpectRefused("CopyRegion", {{"to {@0} from {@7} bytes: 8", "overlaps"},
                               {"to {@0} from {@4090} bytes: 8", "the source spans"}});
  ExpectRefused("ReleaseRegion", {{"region: $W", "no region", Code::kNotFound}});
}

TEST_F(Requests, BytesThatAreNoMessageAreRefused) {
  EXPECT_FALSE(daemon->RawRpc("/expertd.v1.Expertd/Route", "\xff\xff\xff").ok());
  EXPECT_EQ(daemon->RawRpc("/expertd.v1.Expertd/Nothing", "").status().code(),
            Code::kUnimplemented);
  EXPECT_OK(daemon->GoodCall());
}

TEST_F(Requests, TensorMayEndOnTheLastByteAndNoFurther) {
  const std::string permute =
      "num_experts: 1 topk_ids {dtype: DTYPE_I32 shape: [1,1] region {@0}} "
      "x {dtype: DTYPE_U8 shape: [1,6] region {@";
  EXPECT_OK(Rpc("MoePermute", permute + "4090}}"));
  ExpectRefused("MoePermute", {{permute + "4091}}", "x spans 6 bytes at offset 4091"}});
}

TEST_F(Requests, OutputsMayBeOtherColumnsOfTheInputsMatrix) {
  Store<int32_t>(region, 0, {0, 0x3f800000, 9, 9, 0x3f800000, 0, 9, 9});
  const std::string reply = Must(Rpc("TopkSoftmax", R"(
      k: 1 logits {dtype: 1 shape: [2,2] strides: [4,1] region {@0}}
      topk_ids {strides: [4,1] region {@8}})"));
  EXPECT_THAT(reply, AllOf(HasSubstr("topk_weights {"), Not(HasSubstr("topk_ids"))));
  EXPECT_THAT(Contents<int32_t>(region, 0, 8),
              ElementsAre(0, 0x3f800000, 1, 9, 0x3f800000, 0, 0, 9));
}

TEST_F(Requests, HandlesMeanNothingOutsideTheirLease) {
  const Client other = daemon->Connect();
  const Region others = Must(other.CreateRegion({.bytes = 4096}));
  const RpcOptions as_other = {.lease = other.lease()};
  EXPECT_THAT(Rpc("Route", "$LOGITS", as_other), StatusIs(Code::kNotFound, HasSubstr("logits")));
  EXPECT_THAT(Rpc("ReleaseExperts", "handle: $W", as_other),
              StatusIs(Code::kNotFound, HasSubstr("no weights")));
  EXPECT_THAT(Rpc("Route", "$LOGITS", {.lease = "0123"}),
              StatusIs(Code::kNotFound, HasSubstr("lease")));
  const auto needs_lease = StatusIs(Code::kFailedPrecondition, HasSubstr("expertd-lease"));
  EXPECT_THAT(Rpc("Route", "$LOGITS", {.lease = ""}), needs_lease);
  EXPECT_THAT(Rpc("CreateRegion", "bytes: 1", {.lease = ""}), needs_lease);
  EXPECT_OK(Rpc("Route", "$LOGITS"));
}

TEST_F(Requests, InlineLayerCallNeedsNoLease) {
  const std::string request =
      "layer {layer: 1} x {dtype: DTYPE_BF16 shape: [1,64] data: '" + std::string(128, '?') + "'} ";
  EXPECT_THAT(
      Must(Rpc("MoeLayer", request, {.lease = ""})),
      AllOf(HasSubstr("out { dtype: DTYPE_BF16 shape: 1 shape: 64"), Not(HasSubstr("topk"))));
  EXPECT_THAT(
      Must(Rpc("MoeLayer", request + "route_only: true", {.lease = ""})),
      AllOf(HasSubstr("topk_ids { dtype: DTYPE_I32 shape: 1 shape: 2"), Not(HasSubstr("out {"))));
}

TEST_F(Requests, NoTokensLaunchNothingButDefineTheOutputs) {
  Store<int32_t>(region, 0, {7, 7, 7, 7});
  const int launches = daemon->modules.Count("launch");
  EXPECT_THAT(Must(Rpc("MoeAlignBlockSize", R"(
      options {device: 'mock:0' report: true} num_experts: 4 block_size: 2
      topk_ids {dtype: DTYPE_I32 shape: [0,2]} sorted_token_ids {shape: 2 region {@0}}
      expert_ids {region {@8}} num_tokens_post_pad {region {@12}})")),
              HasSubstr("report { device: \"mock:0\" batch_calls: 1 "));
  EXPECT_THAT(Contents<int32_t>(region, 0, 4), ElementsAre(0, 0, -1, 0));
  EXPECT_EQ(daemon->modules.Count("launch"), launches);
  EXPECT_THAT(Must(Rpc("MoeLayer", "layer {layer: 1} x {dtype: DTYPE_BF16 shape: [0,64]}")),
              HasSubstr("shape: 0 shape: 64"));
}

TEST_F(Requests, FallbackIsReportedAndLoggedOnce) {
  for (int i = 0; i < 3; ++i) {
    EXPECT_THAT(Must(Rpc("Route", "$LOGITS options {device: 'mock:0' report: true}")),
                HasSubstr("kernels: \"willing\""));
  }
  const std::string log = daemon->Log();
  EXPECT_THAT(log, HasSubstr("picky: it takes nothing"));
  EXPECT_EQ(log.find("picky"), log.rfind("picky"));
  ExpectRefused("MoeUnpermute", {{R"(
      options {device: 'mock:0'} permuted {dtype: 1 shape: [1,1] region {@0}}
      topk_weights {dtype: 1 shape: [1,1] region {@0}}
      inv_permuted_idx {dtype: DTYPE_I32 shape: [1,1] region {@0}})",
                                  "picky: it takes nothing", Code::kUnimplemented}});
}

TEST_F(Requests, DevicesAndModelsAreListed) {
  const DeviceList list = Must(daemon->client.ListDevices());
  ASSERT_EQ(list.devices.size(), 2);
  EXPECT_EQ(list.devices[0].name, "cpu");
  EXPECT_GT(list.devices[0].free_bytes, 0);
  EXPECT_EQ(list.devices[1].description, "Mock GPU");
  const ModelInfo model = Must(daemon->client.ListModels()).at(0);
  EXPECT_EQ(model.name, "tiny");
  EXPECT_EQ(model.family, "deepseek_v3");
  ASSERT_EQ(model.layers.size(), 1);
  EXPECT_EQ(model.layers[0].layer, 1);
  EXPECT_EQ(model.layers[0].experts.experts, 8);
  EXPECT_EQ(model.layers[0].shared_intermediate, 32);
}

// The messages are spelled out, as gRPC installs no headers for them.
TEST_F(Requests, HealthAndReflectionAnswer) {
  const std::string name = "\x12" + std::string("expertd.v1.Expertd");
  const std::string health = "/grpc.health.v1.Health/Check";
  EXPECT_EQ(Must(daemon->RawRpc(health, "")), "\x08\x01");  // SERVING
  EXPECT_EQ(Must(daemon->RawRpc(health, "\x0a" + name)), "\x08\x01");
  const std::string reflect = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo";
  EXPECT_THAT(Must(daemon->RawRpc(reflect, "\x3a\x01*")), HasSubstr(name));  // list_services
  // file_containing_symbol
  EXPECT_THAT(Must(daemon->RawRpc(reflect, "\x22" + name)), HasSubstr("MoeLayerRequest"));
}

}  // namespace
}  // namespace expertd::test
