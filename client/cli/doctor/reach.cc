#include "client/cli/doctor/reach.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/base/output.h"
#include "expertd/region.h"

namespace expertd::cli {
namespace {

// After a socket's path: the second socket, which hands out shared memory.
constexpr char kDescriptorSocket[] = ".fd";

Finding ExplainAbsentSocket(const std::string& path) {
  // A daemon makes the second socket first, and the main one once its models are loaded.
  if (access((path + kDescriptorSocket).c_str(), F_OK) == 0) {
    return {"socket", Verdict::kWarning,
            absl::StrCat("a daemon has claimed ", path, ", but does not serve there yet"),
            "Wait for its models to load, or see its log"};
  }
  std::error_code ignored;
  std::filesystem::path folder = std::filesystem::absolute(path, ignored).parent_path();
  while (folder.has_relative_path() && !exists(folder, ignored)) folder = folder.parent_path();
  const bool writable = access(folder.c_str(), W_OK) == 0;
  return {"socket", Verdict::kWarning, absl::StrCat("no daemon is running at ", path),
          absl::StrCat(writable ? "Start one"
                                : absl::StrCat("This user cannot write to ", folder.string(),
                                               ", so start one with another --listen"),
                       ", or set EXPERTD_ADDRESS to the address in your daemon's log")};
}

// What the files show to be wrong, without connecting.
std::optional<Finding> InspectSocket(const std::string& path) {
  const auto failure = [](std::string found, std::string advice) {
    return Finding{"socket", Verdict::kFailure, std::move(found), std::move(advice)};
  };
  struct stat file = {};
  if (stat(path.c_str(), &file) != 0) {
    if (errno == ENOENT) return ExplainAbsentSocket(path);
    return failure(std::string(absl::ErrnoToStatus(errno, path).message()),
                   "Check the path, and that this user may enter each of its folders");
  }
  if (!S_ISSOCK(file.st_mode))
    return failure(absl::StrCat(path, " is not a socket"), "Name the daemon's socket itself");
  if (access(path.c_str(), W_OK) != 0) {
    return failure(absl::StrCat(path, " is open only to user ", file.st_uid, " and group ",
                                file.st_gid, ", and this is user ", getuid()),
                   "Join that group, or start the daemon with --socket_group");
  }
  if (access((path + kDescriptorSocket).c_str(), W_OK) != 0) {
    return failure(absl::StrCat(path, kDescriptorSocket,
                                " is missing or closed to this user, so no memory can be shared"),
                   "In a container, mount the socket's whole folder. Otherwise restart the daemon");
  }
  return std::nullopt;
}

Finding JudgeServingGpu(const DeviceInfo& device) {
  const std::string found =
      absl::StrCat("the daemon serves on ", device.name, ": ", device.description, ", ", device.isa,
                   ", ", GiB(device.free_bytes), " GiB free");
  if (!device.name.starts_with("cuda:")) return {"driver", Verdict::kOk, found};
  const absl::StatusOr<int> ordinal = LocalCudaOrdinal(device);
  if (ordinal.ok()) return {"driver", Verdict::kOk, found};
  return {"driver", Verdict::kWarning, absl::StrCat(found, "; but ", ordinal.status().message()),
          "A frontend here cannot share GPU memory with it. Give both the same GPU, in "
          "CUDA_VISIBLE_DEVICES or the container's devices"};
}

}  // namespace

std::optional<DeviceList> CheckDaemon(const ClientOptions& options, Findings& findings) {
  const bool local = options.address.starts_with("unix:");
  if (local) {
    if (std::optional<Finding> fault = InspectSocket(options.address.substr(5))) {
      findings.push_back(*std::move(fault));
      return std::nullopt;
    }
  }
  const absl::StatusOr<Client> client = Client::Connect(options);
  const absl::Status health = client.ok() ? client->CheckHealth() : client.status();
  absl::StatusOr<DeviceList> list = health.ok() ? client->ListDevices() : health;
  if (!list.ok()) {
    findings.push_back(
        {"socket", Verdict::kFailure, std::string(list.status().message()),
         local ? "The daemon has ended, or is paused or stopping: see its log, and start it again"
               : "Check the daemon's --listen and any firewall. If it has TLS, give --tls_ca"});
    return std::nullopt;
  }
  const auto name = [](std::string* out, const DeviceInfo& device) { *out += device.name; };
  findings.push_back({"socket", Verdict::kOk,
                      absl::StrCat("expertd ", list->version, " serves at ", options.address,
                                   " on ", absl::StrJoin(list->devices, ", ", name))});
  for (const DeviceInfo& device : list->devices) {
    if (local && device.name != "cpu") findings.push_back(JudgeServingGpu(device));
  }
  return *std::move(list);
}

}  // namespace expertd::cli
