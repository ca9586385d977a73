// The owner of a file descriptor.

#ifndef EXPERTD_SERVICE_BASE_FILE_DESCRIPTOR_H_
#define EXPERTD_SERVICE_BASE_FILE_DESCRIPTOR_H_

#include <unistd.h>

#include <utility>

namespace expertd::service {

class FileDescriptor {
 public:
  explicit FileDescriptor(int fd = -1) : fd_(fd) {}
  FileDescriptor(FileDescriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~FileDescriptor() {
    if (valid()) close(fd_);
  }

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }

 private:
  int fd_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_BASE_FILE_DESCRIPTOR_H_
