#include "service/transport/grpc/reflection.h"

#include <mutex>
#include <set>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "expertd/v1/service.grpc.pb.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/grpcpp.h"
#include "service/handlers/precheck.h"
#include "service/transport/grpc/inflate.h"
#include "service/transport/grpc/rpc.h"

namespace expertd::service {
namespace {

// Each open stream has two threads.
constexpr size_t kMaxReflectionStreams = 64;
constexpr size_t kMaxReflectionStreamsOfPeer = 16;

class NoPlugins final : public grpc::ServerBuilderOption {
  void UpdateArguments(grpc::ChannelArguments*) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    plugins->clear();
  }
};

class ReflectionRelay final : public grpc::Service {
 public:
  ReflectionRelay() {
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::EnableDefaultHealthCheckService(true);  // It too is there only to be listed.
    grpc::ServerBuilder builder;
    builder.RegisterService(&described_);
    unused_queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    channel_ = server_->InProcessChannel({});
    // Newer releases of gRPC have both.
    Add("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo");
    Add("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo");
  }

 private:
  using Bytes = grpc::ByteBuffer;
  using Stream = grpc::ServerReaderWriter<Bytes, Bytes>;
  static constexpr auto kType = grpc::internal::RpcMethod::BIDI_STREAMING;

  void Add(const char* path) {
    const auto relay = [path](ReflectionRelay* self, grpc::ServerContext* context, Stream* client) {
      return self->AdmitAndRelay(path, context->peer(), *client);
    };
    AddMethod(new grpc::internal::RpcServiceMethod(
        path, kType,
        new grpc::internal::BidiStreamingHandler<ReflectionRelay, Bytes, Bytes>(relay, this)));
  }

  grpc::Status AdmitAndRelay(const char* path, const std::string& peer, Stream& client) {
    std::unique_lock lock(mutex_);
    if (peers_.size() == kMaxReflectionStreams ||
        peers_.count(peer) == kMaxReflectionStreamsOfPeer) {
      return {grpc::RESOURCE_EXHAUSTED,
              absl::StrCat("a connection may have ", kMaxReflectionStreamsOfPeer,
                           " reflection streams open, and all together ", kMaxReflectionStreams)};
    }
    const absl::Cleanup closed = [this, entry = peers_.insert(peer)] {
      const std::lock_guard again(mutex_);
      peers_.erase(entry);
    };
    lock.unlock();
    return Relay(path, client);
  }

  // Each request has one reply.
  grpc::Status Relay(const char* path, Stream& client) {
    grpc::ClientContext context;
    const std::unique_ptr<grpc::ClientReaderWriter<Bytes, Bytes>> inner(
        grpc::internal::ClientReaderWriterFactory<Bytes, Bytes>::Create(channel_.get(),
                                                                        {path, kType}, &context));
    grpc::Status refusal;
    for (Bytes request, reply; client.Read(&request);) {
      refusal = ToGrpc(Inflate(request, kMaxRequestFields));
      if (!refusal.ok()) break;
      if (request.Length() > kMaxRequestFields) {
        refusal = {grpc::INVALID_ARGUMENT,
                   absl::StrCat("the request has ", request.Length(),
                                " bytes, but one for reflection may have ", kMaxRequestFields)};
        break;
      }
      if (!inner->Write(request) || !inner->Read(&reply) || !client.Write(reply)) break;
    }
    inner->WritesDone();
    const grpc::Status status = inner->Finish();
    return refusal.ok() ? status : refusal;
  }

  v1::Expertd::Service described_;  // Never called: it puts its name on the list of services.
  // Without one, the server's thread would poll every socket, and calls would pay for a wake-up.
  std::unique_ptr<grpc::ServerCompletionQueue> unused_queue_;
  std::unique_ptr<grpc::Server> server_;
  std::shared_ptr<grpc::Channel> channel_;
  std::mutex mutex_;
  std::multiset<std::string> peers_;  // One for each open stream. Guarded by mutex_.
};

}  // namespace

void LeaveOutReflection(grpc::ServerBuilder& builder) {
  builder.SetOption(std::make_unique<NoPlugins>());
}

std::shared_ptr<grpc::Service> NewReflectionRelay() { return std::make_shared<ReflectionRelay>(); }

}  // namespace expertd::service
