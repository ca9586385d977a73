// Connecting, and asking a daemon about itself.

#include "expertd/client.h"

#include <google/protobuf/empty.pb.h>
#include <google/protobuf/wrappers.pb.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/ordered/stream_channels.h"
#include "client/cpp/shards/shard_set.h"
#include "client/cpp/transport/addresses.h"
#include "client/cpp/transport/connection.h"
#include "client/cpp/wire/wire.h"
#include "expertd/v1/device.pb.h"
#include "expertd/v1/metrics.pb.h"

namespace expertd {
inline namespace api {
namespace {

std::string Variable(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

ModelInfo DecodeModel(const v1::Model& model) {
  ModelInfo info = {.name = model.name(),
                    .family = model.family(),
                    .bytes = model.bytes(),
                    .fingerprint = model.fingerprint(),
                    .shard = {model.shard().index(), std::max<int64_t>(1, model.shard().count())},
                    .router_fingerprint = model.router_fingerprint()};
  for (const v1::LayerInfo& layer : model.layers()) {
    info.layers.push_back({.layer = layer.layer(),
                           .experts = Decode(layer.experts()),
                           .hidden = layer.hidden(),
                           .top_k = layer.top_k(),
                           .shared_intermediate = layer.shared_intermediate(),
                           .bytes = layer.bytes(),
                           .stream_device = layer.stream_device(),
                           .stream_tokens = layer.stream_tokens(),
                           .routing = static_cast<LayerRouting>(layer.routing()),
                           .routed_scale = layer.routed_scale()});
    for (const v1::LayerShare& share : layer.shares()) {
      info.layers.back().shares.push_back(
          {share.device(), share.first_expert(), share.experts(), share.bytes(), share.cached()});
    }
  }
  return info;
}

}  // namespace

std::string DefaultAddress() {
  if (std::string address = Variable("EXPERTD_ADDRESS"); !address.empty()) return address;
  const std::string folder = Variable("XDG_RUNTIME_DIR");
  return absl::StrCat("unix:", folder.empty() ? "/run" : folder, "/expertd/expertd.sock");
}

absl::StatusOr<LaunchMode> LaunchModeNamed(std::string_view setting, std::string_view name) {
  if (name == "auto") return LaunchMode::kAuto;
  if (name == "mapped") return LaunchMode::kMapped;
  if (name == "served") return LaunchMode::kServed;
  return absl::InvalidArgumentError(absl::StrCat(std::string(setting), " is \"",
                                                 absl::CHexEscape(std::string(name)),
                                                 "\", but must be auto, mapped or served"));
}

absl::StatusOr<Client> Client::Connect(const ClientOptions& options) {
  ClientOptions resolved = options;
  if (resolved.address.empty()) resolved.address = DefaultAddress();
  if (resolved.tls.ca.empty()) resolved.tls.ca = Variable("EXPERTD_TLS_CA");
  if (resolved.tls.cert.empty()) resolved.tls.cert = Variable("EXPERTD_TLS_CERT");
  if (resolved.tls.key.empty()) resolved.tls.key = Variable("EXPERTD_TLS_KEY");
  if (resolved.module_dir.empty()) resolved.module_dir = Variable("EXPERTD_MODULE_DIR");
  if (const std::string name = Variable("EXPERTD_LAUNCH"); !resolved.launch) {
    EXPERTD_CLIENT_ASSIGN(resolved.launch,
                          LaunchModeNamed("$EXPERTD_LAUNCH", name.empty() ? "auto" : name));
  }
  const auto addresses = SplitAddresses(resolved.address);
  if (!addresses.ok()) return addresses.status();
  Client client;
  if (addresses->size() == 1) {
    resolved.address = addresses->front();
    EXPERTD_CLIENT_ASSIGN(client.connection_, Connection::Open(resolved, CudaStreamChannels::Make));
    if (resolved.alone || !client.connection_->sharded()) return client;
    client = Client();
  }
  EXPERTD_CLIENT_ASSIGN(client.shard_set_, ShardSet::Open(resolved, *addresses));
  return client;
}

Client& Client::operator=(Client&& other) noexcept {
  if (this != &other) {
    Close();
    connection_ = std::move(other.connection_);
    shard_set_ = std::move(other.shard_set_);
  }
  return *this;
}

Client::~Client() { Close(); }

void Client::Close() {
  if (connection_) connection_->Close();
  if (shard_set_) shard_set_->Close();
}

absl::Status Client::CheckSingle(const char* what) const {
  if (!shard_set_) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      what, " concerns one daemon, but this is a client of the shards at ", address()));
}

std::string Client::address() const {
  if (shard_set_) return shard_set_->options().address;
  return connection_ ? connection_->options().address : "";
}

std::string Client::lease() const { return connection_ ? connection_->lease() : ""; }

bool Client::local() const { return connection_ && !connection_->socket_path().empty(); }

bool Client::orders_streams() const { return connection_ && connection_->orders_streams(); }

absl::StatusOr<bool> Client::MapLayer(const LayerRef& layer, int ordinal, Timeout timeout) const {
  if (shard_set_) return false;
  if (!connection_) return ClosedError();
  if (layer.fingerprint.empty())
    EXPERTD_CLIENT_TRY(connection_->LearnModelName(layer.model, timeout));
  return connection_->stream_channels().MapLayer(layer, ordinal, timeout);
}

absl::Status Client::Check() const {
  if (shard_set_) return absl::OkStatus();
  return connection_ ? connection_->stream_channels().Check() : ClosedError();
}

absl::Status Client::CheckHealth(Timeout timeout) const {
  if (shard_set_) return shard_set_->CheckHealth(timeout);
  if (!connection_) return ClosedError();
  // On the wire these are grpc.health.v1's request for the whole server, and its response.
  const google::protobuf::Empty request;
  google::protobuf::Int32Value response;
  constexpr int kServing = 1;
  EXPERTD_CLIENT_TRY(connection_->Reconnecting(timeout, [&](absl::Duration left) {
    return connection_->Call("/grpc.health.v1.Health/Check", request, &response, left);
  }));
  if (response.value() == kServing) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("expertd at ", address(), " is not serving"));
}

absl::StatusOr<DeviceList> Client::ListDevices(Timeout timeout) const {
  if (shard_set_) return shard_set_->devices();
  v1::ListDevicesResponse response;
  EXPERTD_CLIENT_TRY(
      CallDaemon(connection_.get(), "ListDevices", v1::ListDevicesRequest(), &response, timeout));
  DeviceList list = {.version = response.version()};
  for (const v1::Device& device : response.devices()) {
    list.devices.push_back({.name = device.name(),
                            .description = device.description(),
                            .isa = device.isa(),
                            .uuid = device.uuid(),
                            .total_bytes = device.total_bytes(),
                            .free_bytes = device.free_bytes(),
                            .mappable_regions = device.mappable_regions(),
                            .time_sliced = device.time_sliced()});
  }
  return list;
}

absl::StatusOr<std::vector<ModelInfo>> Client::ListModels(Timeout timeout) const {
  if (shard_set_) return shard_set_->models();
  v1::ListModelsResponse response;
  EXPERTD_CLIENT_TRY(
      CallDaemon(connection_.get(), "ListModels", v1::ListModelsRequest(), &response, timeout));
  std::vector<ModelInfo> models;
  for (const v1::Model& model : response.models()) models.push_back(DecodeModel(model));
  return models;
}

absl::StatusOr<ModelInfo> Client::LoadModel(const std::string& name, Timeout timeout) const {
  EXPERTD_CLIENT_TRY(CheckSingle("LoadModel"));
  v1::LoadModelRequest request;
  request.set_name(name);
  v1::LoadModelResponse response;
  EXPERTD_CLIENT_TRY(CallDaemon(connection_.get(), "LoadModel", request, &response,
                                timeout.value_or(absl::InfiniteDuration())));
  return DecodeModel(response.model());
}

absl::Status Client::UnloadModel(const std::string& name, Timeout timeout) const {
  EXPERTD_CLIENT_TRY(CheckSingle("UnloadModel"));
  if (connection_) connection_->stream_channels().Drain();
  v1::UnloadModelRequest request;
  request.set_name(name);
  v1::UnloadModelResponse response;
  return CallDaemon(connection_.get(), "UnloadModel", request, &response,
                    timeout.value_or(absl::InfiniteDuration()));
}

absl::StatusOr<std::vector<MetricSample>> Client::GetMetrics(Timeout timeout) const {
  EXPERTD_CLIENT_TRY(CheckSingle("GetMetrics"));
  v1::GetMetricsResponse response;
  EXPERTD_CLIENT_TRY(
      CallDaemon(connection_.get(), "GetMetrics", v1::GetMetricsRequest(), &response, timeout));
  std::vector<MetricSample> samples;
  for (const v1::MetricSample& sample : response.samples()) {
    samples.push_back(
        {sample.name(), {sample.labels().begin(), sample.labels().end()}, sample.value()});
  }
  return samples;
}

}  // namespace api
}  // namespace expertd
