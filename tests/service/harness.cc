#include "tests/service/harness.h"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/message.h"
#include "google/protobuf/text_format.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub.h"

namespace expertd::test {
namespace {

namespace pb = google::protobuf;

int Occurrences(const std::string& text, const std::string& part) {
  return std::vector<std::string>(absl::StrSplit(text, part)).size() - 1;
}

std::unique_ptr<pb::Message> NewMessage(const std::string& name) {
  const pb::Descriptor* const type =
      pb::DescriptorPool::generated_pool()->FindMessageTypeByName("expertd.v1." + name);
  return std::unique_ptr<pb::Message>(
      pb::MessageFactory::generated_factory()->GetPrototype(type)->New());
}

}  // namespace

bool Eventually(const std::function<bool()>& condition) {
  const absl::Time deadline = absl::Now() + absl::Minutes(1);
  for (; absl::Now() < deadline; absl::SleepFor(absl::Milliseconds(2))) {
    if (condition()) return true;
  }
  return false;
}

pid_t Spawn(std::vector<std::string> words) {
  std::vector<char*> argv(words.size() + 1);
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
  pid_t pid = 0;
  if (posix_spawn(&pid, argv[0], nullptr, nullptr, argv.data(), environ) != 0) {
    throw std::runtime_error("cannot run " + words[0]);
  }
  return pid;
}

int WaitFor(pid_t pid) {
  int status = -1;
  waitpid(pid, &status, 0);
  return status;
}

Modules::Modules() {
  for (const std::filesystem::path& module :
       {ModuleDir() / "libexpertd_cpu.so", ModuleDir() / "libexpertd_cuda.so",
        ModuleDir() / "../expertd-test/libexpertd_mock.so"}) {
    std::filesystem::create_symlink(module, path() / module.filename());
  }
  Set("events");
}

void Modules::MockCuda() const {
  Set("as_cuda");
  Clear("libexpertd_cuda.so");
  std::filesystem::copy_symlink(path() / "libexpertd_mock.so", path() / "libexpertd_cuda.so");
}

int Modules::Count(const std::string& event) const {
  return Occurrences(ReadFile(path() / "events"), "[" + event + "]");
}

bool Modules::Await(const std::string& event, int count) const {
  return Eventually([&] { return Count(event) >= count; });
}

TestDaemon::TestDaemon(LaunchOptions options) {
  options.flags.push_back(modules.flag());
  options.log_file = modules.path() / "log";
  process = Must(Daemon::Launch(options));
  modules.Set("events");  // Forgets those of the start.
  client = Connect();
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  channel_ =
      grpc::CreateCustomChannel(process.address(), grpc::InsecureChannelCredentials(), arguments);
}

TestDaemon::~TestDaemon() {
  modules.Clear("hold_launch");
  modules.Clear("hold_store");
  modules.Clear("hold_wait");
  client.Close();
  channel_.reset();
  EXPECT_OK(process.Stop()) << Log();
}

absl::StatusOr<std::string> TestDaemon::RawRpc(const std::string& path, const std::string& request,
                                               const RpcOptions& options) const {
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + options.timeout));
  context.AddMetadata("expertd-lease", options.lease.value_or(client.lease()));
  if (options.gzip) context.set_compression_algorithm(GRPC_COMPRESS_GZIP);
  const grpc::Slice bytes(request);
  grpc::CompletionQueue queue;
  const auto call = grpc::GenericStub(channel_).PrepareUnaryCall(
      &context, path, grpc::ByteBuffer(&bytes, 1), &queue);
  grpc::ByteBuffer reply;
  grpc::Status status;
  call->StartCall();
  call->Finish(&reply, &status, nullptr);
  if (options.cancel_after) {
    absl::SleepFor(*options.cancel_after);
    context.TryCancel();
  }
  void* tag = nullptr;
  bool ok = false;
  queue.Next(&tag, &ok);
  if (!status.ok()) return absl::Status(Code(status.error_code()), status.error_message());
  grpc::Slice flat;
  reply.DumpToSingleSlice(&flat);
  return std::string(flat.begin(), flat.end());
}

absl::StatusOr<std::string> TestDaemon::Rpc(const std::string& method, const std::string& request,
                                            const RpcOptions& options) const {
  const auto message = NewMessage(method + "Request");
  if (!pb::TextFormat::ParseFromString(request, message.get())) throw std::runtime_error(request);
  const absl::StatusOr<std::string> bytes =
      RawRpc("/expertd.v1.Expertd/" + method, message->SerializeAsString(), options);
  if (!bytes.ok()) return bytes.status();
  const auto reply = NewMessage((method == "TopkSoftmax" ? "Route" : method) + "Response");
  reply->ParseFromString(*bytes);
  pb::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  std::string text;
  printer.PrintToString(*reply, &text);
  return text;
}

absl::Status TestDaemon::GoodCall(const CallOptions& options) const {
  const float logits[] = {0, 5, 1, 2};
  float weight = 0;
  int32_t id = 0;
  const Client::Result result =
      client.TopkSoftmax({.logits = Tensor::Host(logits, DType::kF32, {1, 4}),
                          .k = 1,
                          .renormalize = true,
                          .topk_weights = Tensor::Host(&weight, DType::kF32, {1, 1}),
                          .topk_ids = Tensor::Host(&id, DType::kI32, {1, 1})},
                         options);
  if (!result.ok()) return result.status();
  return id == 1 && std::abs(weight - 1) < 1e-5 ? absl::OkStatus()
                                                : absl::DataLossError("wrong routing");
}

int TestDaemon::Used(const std::string& resource) const {
  for (MetricSample& sample : Must(client.GetMetrics())) {
    if (sample.name == "expertd_resource_used" && sample.labels["resource"] == resource)
      return sample.value;
  }
  return -1;
}

int TestDaemon::MappedRegions(const std::string& label) const {
  std::ifstream maps("/proc/" + std::to_string(process.pid()) + "/maps");
  return Occurrences({std::istreambuf_iterator<char>(maps), {}}, label);
}

absl::StatusOr<Experts> LoadOnes(const Client& client, const std::string& device) {
  const std::vector<uint16_t> ones(2 * 16 * 16, 0x3f80);
  return client.LoadExperts({.w13 = Tensor::Host(ones.data(), DType::kBf16, {2, 16, 16}),
                             .w2 = Tensor::Host(ones.data(), DType::kBf16, {2, 16, 8}),
                             .device = device});
}

int Redeem(const std::string& address, const std::string& ticket, int* kept) {
  sockaddr_un name = {.sun_family = AF_UNIX};
  (address.substr(std::strlen("unix:")) + ".fd").copy(name.sun_path, sizeof name.sun_path - 1);
  const int connection = socket(AF_UNIX, SOCK_SEQPACKET, 0);
  EXPECT_EQ(connect(connection, reinterpret_cast<sockaddr*>(&name), sizeof name), 0);
  EXPECT_EQ(send(connection, ticket.data(), ticket.size(), 0), std::ssize(ticket));
  char answer = -1;
  iovec payload = {&answer, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message = {.msg_iov = &payload,
                    .msg_iovlen = 1,
                    .msg_control = control,
                    .msg_controllen = sizeof control};
  EXPECT_EQ(recvmsg(connection, &message, 0), 1);
  if (kept != nullptr) *kept = connection;
  if (kept == nullptr) close(connection);
  int fd = -1;
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message))
    std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
  EXPECT_EQ(answer, fd < 0 ? 1 : 0);
  return fd;
}

std::string Nested(int field, const std::string& contents) {
  uint8_t prefix[10], *end = prefix;
  for (const int number : {field << 3 | 2, static_cast<int>(contents.size())})
    end = pb::io::CodedOutputStream::WriteVarint32ToArray(number, end);
  return std::string(prefix, end) + contents;
}

std::string Field(const std::string& message, const std::string& name) {
  const std::vector<std::string> words =
      absl::StrSplit(message, absl::ByAnyChar(" \""), absl::SkipEmpty());
  return words.at(std::ranges::find(words, name + ":") - words.begin() + 1);
}

}  // namespace expertd::test
