#include "service/main/metrics_port.h"

#include <microhttpd.h>
#include <sys/socket.h>
#include <zlib.h>

#include <optional>
#include <string_view>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "service/base/status.h"
#include "service/base/threads.h"

namespace expertd::service {
namespace {

constexpr unsigned kIdleConnectionSeconds = 30;

// Nothing if zlib has no memory.
std::optional<std::string> Gzip(std::string& text) {
  constexpr int kWindowWithGzipHeader = MAX_WBITS + 16;
  z_stream stream = {};
  if (deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, kWindowWithGzipHeader, MAX_MEM_LEVEL,
                   Z_DEFAULT_STRATEGY) != Z_OK) {
    return std::nullopt;
  }
  std::string packed(deflateBound(&stream, text.size()), '\0');
  stream.next_in = reinterpret_cast<Bytef*>(text.data());
  stream.avail_in = text.size();
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  const int result = deflate(&stream, Z_FINISH);
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  if (result != Z_STREAM_END) return std::nullopt;
  return packed;
}

MHD_Result SendText(MHD_Connection* connection, unsigned status, std::string text) {
  const char* const accepted =
      MHD_lookup_connection_value(connection, MHD_HEADER_KIND, MHD_HTTP_HEADER_ACCEPT_ENCODING);
  std::optional<std::string> packed;
  if (accepted != nullptr && absl::StrContains(accepted, "gzip")) packed = Gzip(text);
  std::string& body = packed ? *packed : text;
  MHD_Response* const response =
      MHD_create_response_from_buffer(body.size(), body.data(), MHD_RESPMEM_MUST_COPY);
  if (response == nullptr) return MHD_NO;
  MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
                          "text/plain; version=0.0.4; charset=utf-8");
  if (packed) MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_ENCODING, "gzip");
  const MHD_Result queued = MHD_queue_response(connection, status, response);
  MHD_destroy_response(response);
  return queued;
}

MHD_Result AnswerScrape(void* metrics, MHD_Connection* connection, const char* path,
                        const char* method, const char* /*version*/, const char* /*body*/,
                        size_t* /*body_bytes*/, void** /*request*/) {
  if (std::string_view(path) != "/metrics")
    return SendText(connection, MHD_HTTP_NOT_FOUND, "The metrics are at /metrics\n");
  if (const std::string_view verb = method; verb != "GET" && verb != "HEAD")
    return SendText(connection, MHD_HTTP_METHOD_NOT_ALLOWED, "Use GET\n");
  return SendText(connection, MHD_HTTP_OK, static_cast<const Metrics*>(metrics)->Text());
}

}  // namespace

MetricsPort::MetricsPort() : server_(nullptr, MHD_stop_daemon) {}

absl::StatusOr<std::unique_ptr<MetricsPort>> MetricsPort::Start(const std::string& address,
                                                                Metrics& metrics) {
  std::unique_ptr<MetricsPort> port(new MetricsPort);
  const absl::Status status = port->Listen(address, metrics);
  if (status.ok()) return port;
  return absl::Status(status.code(),
                      absl::StrCat("cannot serve metrics on ", address, ": ", status.message()));
}

absl::Status MetricsPort::Listen(const std::string& address, Metrics& metrics) {
  EXPERTD_ASSIGN_OR_RETURN(endpoints_,
                           Endpoint::Claim({.addresses = {address}, .beyond_loopback = true}));
  EXPERTD_RETURN_IF_ERROR(CheckThreadsCanStart("metrics", 1));
  server_.reset(
      MHD_start_daemon(MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_NO_LISTEN_SOCKET | MHD_USE_ITC, 0,
                       nullptr, nullptr, AnswerScrape, &metrics, MHD_OPTION_CONNECTION_TIMEOUT,
                       kIdleConnectionSeconds, MHD_OPTION_END));
  if (server_ == nullptr) return absl::UnavailableError("the HTTP server's thread did not start");
  const auto hand_over = [this](const Endpoint&, int fd) {
    sockaddr_storage peer = {};
    socklen_t bytes = sizeof peer;
    getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &bytes);
    MHD_add_connection(server_.get(), fd, reinterpret_cast<sockaddr*>(&peer), bytes);
  };
  EXPERTD_ASSIGN_OR_RETURN(listener_,
                           Listener::Start(endpoints_, {.serve = hand_over, .uses_reserve = true}));
  return absl::OkStatus();
}

}  // namespace expertd::service
