#include "tests/bench/native/echo.h"

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <stdexcept>

namespace expertd::test {
namespace {

void Await(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  bool ok = false;
  if (!queue.Next(&tag, &ok) || !ok) throw std::runtime_error("the echo has failed");
}

[[noreturn]] void Serve(int port_pipe) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  grpc::AsyncGenericService service;
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.SetMaxReceiveMessageSize(-1).RegisterAsyncGenericService(&service);
  const auto queue = builder.AddCompletionQueue();
  const auto server = builder.BuildAndStart();
  if (write(port_pipe, &port, sizeof port) < 0) _exit(1);
  while (true) {
    grpc::GenericServerContext context;
    grpc::GenericServerAsyncReaderWriter stream(&context);
    service.RequestCall(&context, &stream, queue.get(), queue.get(), &stream);
    Await(*queue);
    grpc::ByteBuffer message;
    stream.Read(&message, &stream);
    Await(*queue);
    stream.WriteAndFinish(message, {}, grpc::Status::OK, &stream);
    Await(*queue);
  }
}

}  // namespace

struct Echo::State {
  pid_t server;
  grpc::GenericStub stub;
  grpc::CompletionQueue queue;
};

Echo::Echo() {
  int ends[2], port = 0;
  if (pipe(ends) != 0) throw std::runtime_error("cannot make a pipe");
  const pid_t server = fork();
  if (server == 0) Serve(ends[1]);
  close(ends[1]);
  if (read(ends[0], &port, sizeof port) <= 0) throw std::runtime_error("the echo did not start");
  close(ends[0]);
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  const auto channel = grpc::CreateCustomChannel("127.0.0.1:" + std::to_string(port),
                                                 grpc::InsecureChannelCredentials(), arguments);
  state_.reset(new State{server, grpc::GenericStub(channel)});
}

Echo::~Echo() {
  kill(state_->server, SIGKILL);
  waitpid(state_->server, nullptr, 0);
}

void Echo::Call(const std::string& bytes) {
  const grpc::Slice slice(bytes.data(), bytes.size(), grpc::Slice::STATIC_SLICE);
  grpc::ClientContext context;
  grpc::ByteBuffer reply;
  grpc::Status status;
  const auto call =
      state_->stub.PrepareUnaryCall(&context, "/echo", grpc::ByteBuffer(&slice, 1), &state_->queue);
  call->StartCall();
  call->Finish(&reply, &status, this);
  Await(state_->queue);
  if (reply.Length() != bytes.size())
    throw std::runtime_error("the echo has failed: " + status.error_message());
}

}  // namespace expertd::test
