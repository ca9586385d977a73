// That common/op_table.h and the .proto files describe the same operands. The compiler already
// refuses a field that the table has and a message lacks; these tests find the reverse.

#include "common/op_table.h"

#include <string>
#include <vector>

#include "expertd/v1/execute.pb.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace expertd::op_table {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using testing::UnorderedElementsAreArray;
using Names = std::vector<std::string>;

// An entry of the table, as values.
struct Entry {
  std::string name;
  const Descriptor* request;
  const Descriptor* response;
  bool has_cache;
  Names tensors, outputs, scalars, defaulted;
};

void PrintTo(const Entry& entry, std::ostream* out) { *out << entry.name; }

template <typename Op>
Entry EntryOf(const char* name, const Descriptor* request, const Descriptor* response) {
  Entry entry = {name, request, response, Op::kCache != Cache::kNone};
  ForEach(typename Op::Outputs(), [&](auto field) { entry.outputs.push_back(field.kName); });
  entry.tensors = entry.outputs;
  ForEach(typename Op::Inputs(), [&](auto field) { entry.tensors.push_back(field.kName); });
  ForEach(typename Op::Scalars(), [&]<typename Field>(Field) {
    entry.scalars.push_back(Field::kName);
    if constexpr (requires { Field::kDefault; }) entry.defaulted.push_back(Field::kName);
  });
  return entry;
}

std::vector<Entry> Entries() {
#define EXPERTD_ENTRY(Name, name, Response) \
  EntryOf<Name>(#name, v1::Name##Request::descriptor(), v1::Response::descriptor()),
  return {EXPERTD_OP_RPCS(EXPERTD_ENTRY)};
#undef EXPERTD_ENTRY
}

Names FieldsWhere(const Descriptor* message, bool (*wanted)(const FieldDescriptor&)) {
  Names names;
  for (int i = 0; i < message->field_count(); ++i) {
    if (wanted(*message->field(i))) names.push_back(message->field(i)->name());
  }
  return names;
}

bool IsTensor(const FieldDescriptor& field) {
  return field.message_type() == v1::Tensor::descriptor();
}

// The table leaves out FusedMoe's choice of weights, which is the only oneof.
bool IsScalar(const FieldDescriptor& field) {
  return field.message_type() == nullptr && field.real_containing_oneof() == nullptr;
}

class OpTableEntry : public testing::TestWithParam<Entry> {};

TEST_P(OpTableEntry, HasTheRequestsTensors) {
  const Entry& op = GetParam();
  EXPECT_THAT(op.tensors, UnorderedElementsAreArray(FieldsWhere(op.request, IsTensor)));
  EXPECT_EQ(op.has_cache, op.request->FindFieldByName("cache") != nullptr);
}

TEST_P(OpTableEntry, HasTheResponsesTensorsAsItsOutputs) {
  const Entry& op = GetParam();
  EXPECT_THAT(op.outputs, UnorderedElementsAreArray(FieldsWhere(op.response, IsTensor)));
}

TEST_P(OpTableEntry, HasTheRequestsScalarsAndADefaultForEachOptionalOne) {
  const Entry& op = GetParam();
  const auto is_optional = [](const FieldDescriptor& field) {
    return field.has_optional_keyword();
  };
  EXPECT_THAT(op.scalars, UnorderedElementsAreArray(FieldsWhere(op.request, IsScalar)));
  EXPECT_THAT(op.defaulted, UnorderedElementsAreArray(FieldsWhere(op.request, is_optional)));
}

INSTANTIATE_TEST_SUITE_P(, OpTableEntry, testing::ValuesIn(Entries()),
                         testing::PrintToStringParamName());

TEST(OpTable, HasEveryOpThatARequestCanCarry) {
  Names names;
  for (const Entry& op : Entries()) names.push_back(op.name);
  const auto any = [](const FieldDescriptor&) { return true; };
  EXPECT_THAT(names, UnorderedElementsAreArray(FieldsWhere(v1::OpRequest::descriptor(), any)));
}

TEST(OpTable, HasTheTensorsOfLoadExperts) {
  Names names;
  ForEach(ExpertTensors(), [&](auto field) { names.push_back(field.kName); });
  EXPECT_THAT(names, UnorderedElementsAreArray(
                         FieldsWhere(v1::LoadExpertsRequest::descriptor(), IsTensor)));
}

}  // namespace
}  // namespace expertd::op_table
