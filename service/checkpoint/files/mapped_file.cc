#include "service/checkpoint/files/mapped_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <tuple>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "service/base/status.h"
#include "service/checkpoint/files/folder.h"

namespace expertd::service {
namespace {

// Without O_NONBLOCK, a FIFO would wait for a writer.
constexpr int kOpenFlags = O_RDONLY | O_CLOEXEC | O_NONBLOCK;

// A writer can set the modification time back, as `cp -p` does, but not the change time.
auto SizeAndTimes(const struct stat& info) {
  return std::tuple(info.st_size, info.st_mtim.tv_sec, info.st_mtim.tv_nsec, info.st_ctim.tv_sec,
                    info.st_ctim.tv_nsec);
}

// A file's times miss a write() that began before they were read, and stores through a mapping.
// Both need the file to be open for writing, and then Linux grants no read lease on it. False if
// that cannot be told: only the owner may ask, and network file systems refuse for other reasons.
bool HasWriter(int fd) {
  constexpr uint32_t kLocal[] = {EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, TMPFS_MAGIC,
                                 OVERLAYFS_SUPER_MAGIC};
  struct statfs system;
  if (fstatfs(fd, &system) != 0) return false;
  if (std::ranges::count(kLocal, static_cast<uint32_t>(system.f_type)) == 0) return false;
  // A writer that comes during the lease would send SIGIO, which kills. SIGURG is ignored.
  if (fcntl(fd, F_SETSIG, SIGURG) != 0) return false;
  if (fcntl(fd, F_SETLEASE, F_RDLCK) != 0) return errno == EAGAIN;
  fcntl(fd, F_SETLEASE, F_UNLCK);
  return false;
}

}  // namespace

MappedFile::MappedFile(std::filesystem::path path, const struct stat& opened, char* data)
    : path_(std::move(path)),
      opened_(opened),
      data_(data, Unmap{static_cast<size_t>(opened.st_size)}),
      guard_(bytes()) {}

absl::StatusOr<std::unique_ptr<MappedFile>> MappedFile::Open(const std::filesystem::path& path) {
  const auto refuse = [&](const char* cause) {
    return absl::InvalidArgumentError(absl::StrCat(path.string(), " ", cause));
  };
  const int fd = open(path.c_str(), kOpenFlags);
  if (fd < 0) return absl::ErrnoToStatus(errno, path.string());
  const absl::Cleanup close_fd = [fd] { close(fd); };

  struct stat info;
  if (fstat(fd, &info) != 0) return absl::ErrnoToStatus(errno, path.string());
  if (!S_ISREG(info.st_mode)) return refuse("is not a regular file");
  if (HasWriter(fd)) {
    return absl::AbortedError(
        absl::StrCat(path.string(), " is open for writing; load it once its writer has closed it"));
  }
  if (info.st_size == 0) return refuse("is empty");
  void* const data = mmap(nullptr, info.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
  if (data == MAP_FAILED) return absl::ErrnoToStatus(errno, path.string());

  std::unique_ptr<MappedFile> file(new MappedFile(path, info, static_cast<char*>(data)));
  if (file->bytes().starts_with("version https://git-lfs")) {
    return refuse("is a Git LFS pointer; `git lfs pull` fetches the file itself");
  }
  return file;
}

absl::Status MappedFile::CheckUnchanged() const {
  const auto changed = [&](const std::string& how) {
    return absl::AbortedError(absl::StrCat(path_.string(), " was ", how, " while it was read"));
  };
  // NFS asks the server for a file's times when it is opened; stat() may answer from a cache.
  const int fd = open(path_.c_str(), kOpenFlags);
  if (fd < 0) {
    return errno == ENOENT ? changed("removed") : absl::ErrnoToStatus(errno, path_.string());
  }
  const absl::Cleanup close_fd = [fd] { close(fd); };
  const bool has_writer = HasWriter(fd);
  struct stat now;
  if (fstat(fd, &now) != 0) return absl::ErrnoToStatus(errno, path_.string());

  if (now.st_dev != opened_.st_dev || now.st_ino != opened_.st_ino) return changed("replaced");
  if (now.st_size < opened_.st_size) {
    return changed(absl::StrCat("truncated from ", opened_.st_size, " to ", now.st_size, " bytes"));
  }
  if (SizeAndTimes(now) != SizeAndTimes(opened_)) return changed("changed");
  if (has_writer) return changed("opened for writing");
  if (!guard_.faulted()) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(path_.string(), " could not be read: I/O error"));
}

void MappedFile::Evict(std::string_view range) const {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(range.data()) - reinterpret_cast<uintptr_t>(data_.get());
  if (offset >= bytes().size()) return;
  // A fault also maps its neighbours, up to a huge page's worth.
  constexpr size_t kReach = size_t{2} << 20;
  const size_t begin = offset < kReach ? 0 : (offset / kReach - 1) * kReach;
  const size_t end = std::min(offset + range.size() + kReach, bytes().size());
  madvise(data_.get() + begin, end - begin, MADV_DONTNEED);
}

void MappedFile::Advise(int advice) const { madvise(data_.get(), bytes().size(), advice); }

void MappedFile::Unmap::operator()(char* data) const { munmap(data, size); }

absl::StatusOr<std::string_view> MappedFiles::Add(const std::filesystem::path& path) {
  if (!root_.empty() && !LiesInside(root_, path)) {
    return absl::PermissionDeniedError(absl::StrCat(path.string(), " leads outside --model_root"));
  }
  EXPERTD_ASSIGN_OR_RETURN(std::unique_ptr<MappedFile> file, MappedFile::Open(path));
  return files_.emplace_back(std::move(file))->bytes();
}

absl::Status MappedFiles::CheckUnchanged() const {
  for (const auto& file : files_) EXPERTD_RETURN_IF_ERROR(file->CheckUnchanged());
  return absl::OkStatus();
}

void MappedFiles::Evict(std::string_view range) const {
  for (const auto& file : files_) file->Evict(range);
}

void MappedFiles::Advise(int advice) const {
  for (const auto& file : files_) file->Advise(advice);
}

}  // namespace expertd::service
