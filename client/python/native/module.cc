// expertd._native. The package's Python modules are its only callers.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "client/cpp/cuda/stream_mark.h"
#include "client/python/native/call.h"
#include "client/python/native/session.h"
#include "client/python/native/signals.h"
#include "client/python/native/support.h"
#include "expertd/daemon.h"
#include "kernels/abi/base/weight_formats.h"

namespace expertd::python {
namespace {

using namespace nb::literals;

std::string Text(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// Makes one of the dataclasses in expertd._core._types.
nb::object Record(const char* name) {
  return nb::module_::import_("expertd._core._types").attr(name);
}

nb::object Describe(const ExpertsInfo& info) {
  // A newer daemon may have more formats.
  const auto format = static_cast<size_t>(info.format);
  const char* const dtype = info.dtype == DType::kF32   ? "float32"
                            : info.dtype == DType::kF16 ? "float16"
                                                        : "bfloat16";
  return Record("ExpertsInfo")(
      info.device, dtype, info.experts, info.hidden, info.intermediate, info.first_expert,
      info.global_experts, info.bytes,
      format < std::size(kWeightFormats) ? kWeightFormats[format].keyword : "unknown");
}

nb::list Devices(const Session& session, nb::handle seconds) {
  const Timeout timeout = TimeoutOf(seconds);
  nb::list devices;
  const DeviceList list =
      Check(Interruptibly([&] { return session.client().ListDevices(timeout); }));
  for (const DeviceInfo& device : list.devices) {
    devices.append(Record("Device")(device.name, device.description, device.isa,
                                    nb::bytes(device.uuid.data(), device.uuid.size()),
                                    device.total_bytes, device.free_bytes,
                                    device.mappable_regions));
  }
  return devices;
}

const char* NameOf(LayerRouting routing) {
  if (routing == LayerRouting::kScores) return "scores";
  return routing == LayerRouting::kTokenIds ? "token_ids" : "frontend";
}

nb::object DescribeModel(const ModelInfo& model) {
  nb::list layers;
  for (const LayerInfo& layer : model.layers) {
    nb::list shares;
    for (const LayerShare& share : layer.shares) {
      shares.append(Record("Share")(share.device, share.first_expert, share.experts, share.bytes,
                                    share.cached));
    }
    layers.append(Record("Layer")(layer.layer, Describe(layer.experts), layer.hidden, layer.top_k,
                                  layer.shared_intermediate, layer.bytes, layer.stream_device,
                                  layer.stream_tokens, NameOf(layer.routing), layer.routed_scale,
                                  nb::tuple(shares)));
  }
  return Record("Model")(model.name, model.family, nb::tuple(layers), model.bytes,
                         model.fingerprint, model.shard.index, model.shard.count,
                         model.router_fingerprint);
}

nb::list Models(const Session& session) {
  nb::list models;
  for (const ModelInfo& model :
       Check(Interruptibly([&] { return session.client().ListModels(); }))) {
    models.append(DescribeModel(model));
  }
  return models;
}

nb::object LoadModel(const Session& session, const std::string& name, nb::handle seconds) {
  const Timeout timeout = TimeoutOf(seconds);
  return DescribeModel(
      Check(Interruptibly([&] { return session.client().LoadModel(name, timeout); })));
}

void UnloadModel(const Session& session, const std::string& name, nb::handle seconds) {
  const Timeout timeout = TimeoutOf(seconds);
  Check(Interruptibly([&] { return session.client().UnloadModel(name, timeout); }));
}

bool MapLayer(const Session& session, std::string model, int64_t number, int64_t shard,
              int64_t shards, int ordinal) {
  const LayerRef layer = LayerRefOf(std::move(model), number, shard, shards);
  return Check(Interruptibly([&] { return session.client().MapLayer(layer, ordinal); }));
}

void Connect(Session* self, const nb::bytes& address, nb::handle timeout, const nb::bytes& ca,
             const nb::bytes& cert, const nb::bytes& key, double grace, bool alone,
             const std::optional<std::string>& launch, const nb::bytes& module_dir) {
  ClientOptions options = {.address = Text(address),
                           .tls = {Text(ca), Text(cert), Text(key)},
                           .grace = absl::Seconds(grace),
                           .alone = alone,
                           .module_dir = Text(module_dir)};
  if (launch) options.launch = Check(LaunchModeNamed("launch", *launch));
  options.timeout = TimeoutOf(timeout).value_or(absl::InfiniteDuration());
  options.connect_timeout = std::min(options.connect_timeout, options.timeout);
  new (self) Session(Check(Interruptibly([&] { return Client::Connect(options); })));
}

void Allocate(Block* self, std::shared_ptr<Session> session, uint64_t bytes, std::string device,
              bool scratch, nb::handle seconds) {
  const RegionOptions options = {.bytes = bytes, .device = std::move(device)};
  const Timeout timeout = TimeoutOf(seconds);
  Region region =
      Check(Interruptibly([&] { return session->client().CreateRegion(options, timeout); }));
  session->CheckOpen();
  new (self) Block(std::move(session), std::move(region),
                   scratch ? Block::Contents::kScratch : Block::Contents::kOutliveSession);
}

// The whole block as uint8. The array keeps it alive.
template <typename Framework>
nb::ndarray<Framework> Bytes(nb::pointer_and_handle<Block> block) {
  const Region& region = block.p->region();
  const std::optional<int> ordinal = region.cuda_ordinal();
  return {region.data(),
          {region.bytes()},
          block.h,
          {},
          nb::dtype<uint8_t>(),
          ordinal ? nb::device::cuda::value : nb::device::cpu::value,
          ordinal.value_or(0)};
}

// `bytes` is the product of `shape`.
void AllocateRemote(Remote* self, std::shared_ptr<Session> session, Dims shape, uint64_t bytes,
                    std::string device) {
  const RegionOptions options = {.bytes = bytes, .device = std::move(device), .map = false};
  Region region = Check(Interruptibly([&] { return session->client().CreateRegion(options); }));
  new (self) Remote(std::move(session), std::move(region), std::move(shape));
}

template <typename Byte>
using HostBytes = nb::ndarray<Byte, nb::c_contig, nb::device::cpu>;

void ReadRemote(const Remote& self, uint64_t offset, const HostBytes<uint8_t>& to) {
  Check(Interruptibly([&] { return self.region().Read(offset, to.data(), to.size()); }));
}

void WriteRemote(const Remote& self, uint64_t offset, const HostBytes<const uint8_t>& from) {
  Check(Interruptibly([&] { return self.region().Write(offset, from.data(), from.size()); }));
}

void Launch(Daemon* self, const nb::bytes& executable, std::string devices,
            std::vector<std::string> listen, const std::vector<nb::bytes>& flags,
            const nb::bytes& log_file) {
  LaunchOptions options = {.executable = Text(executable),
                           .devices = std::move(devices),
                           .listen = std::move(listen),
                           .log_file = Text(log_file)};
  for (const nb::bytes& flag : flags) options.flags.push_back(Text(flag));
  new (self) Daemon(Check(Interruptibly([&] { return Daemon::Launch(options); })));
}

std::optional<int> CudaOrdinal(std::string name, const nb::bytes& uuid) {
  const DeviceInfo device = {.name = std::move(name), .uuid = Text(uuid)};
  const absl::StatusOr<int> ordinal = WithoutGil([&] { return LocalCudaOrdinal(device); });
  return ordinal.ok() ? std::optional(*ordinal) : std::nullopt;
}

// torch gives a cudaStream_t as an integer.
void* StreamHandle(uintptr_t stream) {
  return reinterpret_cast<void*>(stream);  // NOLINT(performance-no-int-to-ptr)
}

void Synchronize(int ordinal, uintptr_t stream) {
  Check(Interruptibly([&] { return AwaitStream({StreamHandle(stream), ordinal}); }));
}

// Moved out while the GIL is held, so that two threads cannot both end it.
template <typename Handle>
void End(Handle& handle) {
  Handle taken = std::move(handle);
  Interruptibly([&] {
    taken = Handle();
    return true;
  });
}

}  // namespace

NB_MODULE(_native, module) {
  // The unwinding of a thread is no C++ exception, and nanobind would rethrow a null pointer.
  nb::register_exception_translator([](const std::exception_ptr& exception, void*) {
    if (!exception) Park();
    std::rethrow_exception(exception);
  });
  // Tensors that outlive the module at exit are no fault of the user's.
  nb::set_leak_warnings(false);
  module.attr("version") = EXPERTD_VERSION;
  nb::dict formats;
  for (const FormatTraits& traits : kWeightFormats) formats[traits.keyword] = int{traits.format};
  module.attr("weight_formats") = formats;
  module.def("cuda_ordinal", CudaOrdinal);
  module.def("synchronize", Synchronize);

  nb::class_<Daemon>(module, "Daemon")
      .def("__init__", Launch)
      .def_prop_ro("addresses", &Daemon::addresses)
      .def_prop_ro("pid", &Daemon::pid)
      .def("stop", End<Daemon>);

  nb::class_<Experts>(module, "Experts")
      .def_prop_ro("handle", &Experts::handle)
      .def_prop_ro("info", [](const Experts& experts) { return Describe(experts.info()); })
      .def("release", End<Experts>);

  nb::class_<Session> session(module, "Session");
  session
      .def("__init__", Connect, "address"_a, "timeout"_a.none(), "ca"_a = nb::bytes(""),
           "cert"_a = nb::bytes(""), "key"_a = nb::bytes(""), "grace"_a = 0.0, "alone"_a = false,
           "launch"_a = nb::none(), "module_dir"_a = nb::bytes(""))
      .def_prop_ro("lease", [](const Session& self) { return self.client().lease(); })
      .def_prop_ro("address", [](const Session& self) { return self.client().address(); })
      .def_prop_ro("local", &Session::local)
      .def_prop_ro("orders_streams",
                   [](const Session& self) { return self.client().orders_streams(); })
      .def("check",
           [](const Session& self) { Check(Interruptibly([&] { return self.client().Check(); })); })
      .def("check_open", &Session::CheckOpen)
      .def("check_health",
           [](const Session& self) {
             Check(Interruptibly([&] { return self.client().CheckHealth(); }));
           })
      .def("close", &Session::Close)
      .def("devices", Devices, nb::arg().none() = nb::none())
      .def("map_layer", MapLayer)
      .def("models", Models)
      .def("load_model", LoadModel, nb::arg(), nb::arg().none())
      .def("unload_model", UnloadModel, nb::arg(), nb::arg().none());
  DefineOps(session);

  nb::class_<Block>(module, "Block")
      .def("__init__", Allocate, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("note_last_use",
           [](Block& self, uintptr_t stream) { self.NoteLastUse(StreamHandle(stream)); })
      .def("numpy", Bytes<nb::numpy>)
      .def("capsule", Bytes<nb::no_framework>);

  nb::class_<Remote>(module, "Remote")
      .def("__init__", AllocateRemote)
      .def("read", ReadRemote)
      .def("write", WriteRemote);
}

}  // namespace expertd::python
