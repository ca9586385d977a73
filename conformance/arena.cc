#include "conformance/arena.h"

#include <algorithm>
#include <cstring>

namespace expertd::conformance {
namespace {

constexpr uint16_t kPoison = 0xfffd;
constexpr int64_t kGuardBytes = 512;
constexpr int64_t kPeriod = 65521;

std::mt19937_64 Seeded(std::string_view name) {
  std::seed_seq seeds(name.begin(), name.end());
  return std::mt19937_64(seeds);
}

}  // namespace

Arena::Arena(std::string_view name) : random_(Seeded(name)) {}

ExpertdTensor Arena::Blank(ExpertdDType dtype, ops::Dims shape) {
  const int64_t gap = layout_ == Layout::kDense ? 0 : layout_ == Layout::kPadded ? 64 : 3;
  ExpertdTensor tensor = ops::DenseView(nullptr, dtype, shape);
  for (int i = tensor.rank - 2; i >= 0; --i) {
    tensor.strides[i] = tensor.strides[i + 1] * shape[i + 1] + gap;
  }
  const int64_t lead = kGuardBytes + (layout_ == Layout::kUnaligned ? ElementBytes(dtype) : 0);
  const int64_t span = shape[0] * tensor.strides[0] * ElementBytes(dtype);
  const int64_t bytes = RoundUp(lead + span + kGuardBytes, 256);
  blocks_.push_back({std::vector<uint16_t>(bytes / 2, kPoison), bytes_});
  bytes_ += bytes;
  tensor.data = reinterpret_cast<char*>(blocks_.back().words.data()) + lead;
  return tensor;
}

ExpertdTensor Arena::Uniform(ExpertdDType dtype, ops::Dims shape, double low, double high) {
  const ExpertdTensor tensor = Blank(dtype, shape);
  std::vector<float> values(std::min(ops::ElementCount(tensor), kPeriod));
  for (float& value : values) value = low + (high - low) * 0x1p-53 * (random_() >> 11);
  Fill(tensor, values);
  return tensor;
}

ExpertdTensor Arena::Ints(ExpertdDType dtype, ops::Dims shape,
                          const std::function<int64_t(int64_t)>& value) {
  const ExpertdTensor tensor = Blank(dtype, shape);
  int64_t position = 0;
  ForEachRow(tensor, [&](const ExpertdTensor& row) {
    for (int64_t i = 0; i < row.shape[0]; ++i) ops::StoreInt(row, {i}, value(position++));
  });
  return tensor;
}

Image Arena::Snapshot() const {
  Image image;
  image.reserve(bytes_);
  for (const Block& block : blocks_) {
    image.insert(image.end(), block.data(), block.data() + block.bytes());
  }
  return image;
}

uint64_t Arena::FirstDifference(const Image& image) const {
  for (const Block& block : blocks_) {
    const char* const copy = image.data() + block.offset;
    if (std::memcmp(copy, block.data(), block.bytes()) == 0) continue;
    return std::mismatch(copy, copy + block.bytes(), block.data()).first - image.data();
  }
  return bytes_;
}

uint64_t Arena::Offset(const ExpertdTensor& tensor) const {
  const Block& block = *Find(tensor);
  return block.offset + (static_cast<const char*>(tensor.data) - block.data());
}

ExpertdTensor Arena::Rebase(const ExpertdTensor& tensor, const char* base) const {
  ExpertdTensor moved = tensor;
  if (Holds(tensor)) moved.data = const_cast<char*>(base) + Offset(tensor);
  return moved;
}

const Arena::Block* Arena::Find(const ExpertdTensor& tensor) const {
  const auto address = reinterpret_cast<uintptr_t>(tensor.data);
  for (const Block& block : blocks_) {
    if (address - reinterpret_cast<uintptr_t>(block.data()) < block.bytes()) return &block;
  }
  return nullptr;
}

void ForEachRow(const ExpertdTensor& tensor,
                const std::function<void(const ExpertdTensor&)>& visit) {
  if (tensor.rank == 1) return visit(tensor);
  for (int64_t i = 0; i < tensor.shape[0]; ++i) ForEachRow(ops::Select(tensor, i), visit);
}

uint64_t RowBytes(const ExpertdTensor& row) { return row.shape[0] * ElementBytes(row.dtype); }

void Copy(const ExpertdTensor& to, const ExpertdTensor& from) {
  if (to.rank == 1) std::memcpy(to.data, from.data, RowBytes(to));
  for (int64_t i = 0; to.rank > 1 && i < to.shape[0]; ++i) {
    Copy(ops::Select(to, i), ops::Select(from, i));
  }
}

void Fill(const ExpertdTensor& tensor, const std::vector<float>& values) {
  std::vector<char> encoded(values.size() * ElementBytes(tensor.dtype));
  const ExpertdTensor period = ops::DenseView(encoded.data(), tensor.dtype, {std::ssize(values)});
  for (int64_t i = 0; i < period.shape[0]; ++i) ops::StoreFloat(period, {i}, values[i]);
  uint64_t next = 0;
  ForEachRow(tensor, [&](const ExpertdTensor& row) {
    for (uint64_t done = 0; done < RowBytes(row);) {
      const uint64_t count = std::min(RowBytes(row) - done, encoded.size() - next);
      std::memcpy(static_cast<char*>(row.data) + done, encoded.data() + next, count);
      done += count;
      next = (next + count) % encoded.size();
    }
  });
}

}  // namespace expertd::conformance
