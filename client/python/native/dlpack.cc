#include "client/python/native/dlpack.h"

#include <nanobind/ndarray.h>

#include <string>
#include <unordered_map>

#include "absl/strings/str_cat.h"

namespace expertd::python {
namespace {

namespace nb = nanobind;
using nb::dlpack::dltensor;

// DLPack 1.3's DLPackExchangeAPI. It describes a tensor with no Python call and no
// allocation, where torch's __dlpack__ takes microseconds.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const void* previous;
  const void* managed_tensor_functions[3];
  int (*describe)(void* object, dltensor* tensor);  // May be null.
  int (*current_stream)(int32_t device_type, int32_t device_id, void** stream);
};

// Null for a type that has none. The GIL guards the cache.
const ExchangeApi* ExchangeApiOf(nb::handle type) {
  static auto& cache = *new std::unordered_map<PyObject*, const ExchangeApi*>;
  if (const auto found = cache.find(type.ptr()); found != cache.end()) return found->second;
  constexpr char kCapsuleName[] = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  const ExchangeApi* api = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), kCapsuleName)) {
    api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
    if (api->major_version != 1 || api->describe == nullptr) api = nullptr;
  }
  // The reference keeps another type from taking this one's address.
  return cache[type.inc_ref().ptr()] = api;
}

[[noreturn]] void Refuse(const char* name, const std::string& why) {
  throw nb::type_error(absl::StrCat(name, " ", why).c_str());
}

std::string Attribute(nb::handle object, const char* name) {
  return nb::str(nb::getattr(object, name, nb::none())).c_str();
}

DType DTypeOf(nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  static constexpr struct {
    Code code;
    int bits;
    DType dtype;
  } kRows[] = {{Code::Float, 32, DType::kF32},
               {Code::Float, 16, DType::kF16},
               {Code::Bfloat, 16, DType::kBf16},
               {Code::Int, 32, DType::kI32},
               {Code::UInt, 32, DType::kU32},
               {Code::Int, 64, DType::kI64},
               {Code::UInt, 8, DType::kU8},
               {Code::Bool, 8, DType::kBool},
               {Code::Float8_E4M3FN, 8, DType::kF8E4m3fn},
               {Code::Float8_E4M3FNUZ, 8, DType::kF8E4m3fnuz}};
  for (const auto& row : kRows) {
    if (Code{dtype.code} == row.code && dtype.bits == row.bits && dtype.lanes == 1)
      return row.dtype;
  }
  return DType::kAbsent;
}

// Empty if row-major. Producers give a dimension of size 1 any stride; here it gets the
// one that a dense tensor would have.
Dims Strides(const dltensor& view) {
  if (view.strides == nullptr) return {};
  int dim = view.ndim - 1;
  for (int64_t dense = 1; dim >= 0 && (view.shape[dim] == 1 || view.strides[dim] == dense); --dim) {
    dense *= view.shape[dim];
  }
  if (dim < 0) return {};
  Dims strides(view.strides, view.strides + view.ndim);
  for (dim = view.ndim - 1; dim >= 0; --dim) {
    if (view.shape[dim] != 1) continue;
    strides[dim] = dim == view.ndim - 1 ? 1 : strides[dim + 1] * view.shape[dim + 1];
  }
  return strides;
}

Imported Convert(const char* name, nb::handle object, const dltensor& view) {
  const DType dtype = DTypeOf(view.dtype);
  if (dtype == DType::kAbsent) {
    Refuse(name, absl::StrCat("has dtype ", Attribute(object, "dtype"),
                              "; expertd takes float32, float16, bfloat16, int32, uint32, int64, "
                              "uint8, bool, float8_e4m3fn and float8_e4m3fnuz"));
  }
  const int device = view.device.device_type;
  const bool on_host = device == nb::device::cpu::value || device == nb::device::cuda_host::value ||
                       device == nb::device::rocm_host::value;
  const bool cuda = device == nb::device::cuda::value;
  if (!on_host && !cuda && device != nb::device::rocm::value &&
      device != nb::device::oneapi::value) {
    Refuse(name, absl::StrCat("is on device ", Attribute(object, "device"),
                              "; expertd takes CPU, CUDA, ROCm and XPU tensors"));
  }
  return {Tensor::Host(static_cast<const char*>(view.data) + view.byte_offset, dtype,
                       Dims(view.shape, view.shape + view.ndim), Strides(view)),
          on_host, cuda, view.device.device_id};
}

Imported ImportByExchange(const char* name, nb::handle object, const ExchangeApi& api) {
  dltensor view;
  if (api.describe(object.ptr(), &view) != 0) {
    nb::python_error cause;
    nb::raise_from(cause, PyExc_TypeError, "%s, on device %s, cannot be exported by DLPack", name,
                   Attribute(object, "device").c_str());
  }
  Imported imported = Convert(name, object, view);
  if (imported.cuda && api.current_stream(view.device.device_type, view.device.device_id,
                                          &imported.stream.emplace()) != 0) {
    throw nb::python_error();
  }
  return imported;
}

template <typename Array>
std::optional<Imported> ImportByProtocol(const char* name, nb::handle object) {
  Array array;
  // A capsule owns its tensor, and would not outlive the import.
  if (PyCapsule_CheckExact(object.ptr()) || !nb::try_cast(object, array, /*convert=*/false)) {
    return std::nullopt;
  }
  return Convert(name, object,
                 {.data = const_cast<void*>(static_cast<const void*>(array.data())),
                  .device = {array.device_type(), array.device_id()},
                  .ndim = static_cast<int32_t>(array.ndim()),
                  .dtype = array.dtype(),
                  .shape = const_cast<int64_t*>(array.shape_ptr()),
                  .strides = const_cast<int64_t*>(array.stride_ptr())});
}

}  // namespace

Imported Import(const char* name, nb::handle object, Access access) {
  if (const ExchangeApi* api = ExchangeApiOf(object.type())) {
    return ImportByExchange(name, object, *api);
  }
  if (access == Access::kWrite) {
    if (auto imported = ImportByProtocol<nb::ndarray<>>(name, object)) return *std::move(imported);
  }
  if (auto imported = ImportByProtocol<nb::ndarray<nb::ro>>(name, object)) {
    if (access == Access::kWrite) Refuse(name, "is an output, but is read-only");
    return *std::move(imported);
  }
  if (!nb::hasattr(object, "dtype")) {
    Refuse(name, absl::StrCat("is of type ", nb::inst_name(object).c_str(), ", not a tensor"));
  }
  Refuse(name,
         absl::StrCat("cannot be exported by DLPack; its dtype is ", Attribute(object, "dtype")));
}

}  // namespace expertd::python
