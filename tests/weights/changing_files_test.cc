// Files that change while they are read. Each change is made at a known point of the read, by the
// reading thread.

#include <fcntl.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <fstream>
#include <functional>
#include <thread>

#include "client/cli/npy.h"
#include "service/models/model.h"
#include "tests/support/status.h"
#include "tests/weights/folder_test.h"

namespace expertd::service {
namespace {

namespace fs = std::filesystem;
using test::StatusIs;
using testing::HasSubstr;

auto IsAbout(const fs::path& file, const std::string& cause) {
  return StatusIs(absl::StatusCode::kAborted, HasSubstr(file.string() + " " + cause));
}

// Some kernels stamp files with a clock of 10 ms. After this, a write gets a newer time.
void AwaitClockTick() { std::this_thread::sleep_for(std::chrono::milliseconds(20)); }

void Overwrite(const fs::path& file) {
  const std::string half(fs::file_size(file) / 2, ' ');
  std::fstream stream(file);
  stream.seekp(-std::ssize(half), std::ios::end) << half;
}

struct Change {
  const char* name;
  void (*make)(const fs::path&);
  const char* error;
};

constexpr Change kChanges[] = {
    {"Overwritten", Overwrite, "was changed"},
    {"OverwrittenUnderItsOldTime",
     [](const fs::path& file) {
       const fs::file_time_type time = fs::last_write_time(file);
       Overwrite(file);
       fs::last_write_time(file, time);
     },
     "was changed"},
    {"Emptied", [](const fs::path& file) { fs::resize_file(file, 0); }, "was truncated"},
    {"CutByAByte", [](const fs::path& file) { fs::resize_file(file, fs::file_size(file) - 1); },
     "was truncated"},
    {"Replaced",
     [](const fs::path& file) {
       fs::copy_file(file, file.string() + ".new");
       fs::rename(file.string() + ".new", file);
     },
     "was replaced"},
    {"Removed", [](const fs::path& file) { fs::remove(file); }, "was removed"},
};

class ChangingFilesTest : public FolderTest {
 protected:
  void WriteLayers(int shards) const {
    test::RandomCheckpoint checkpoint = test::Qwen3Moe({.layers = 2});
    checkpoint.shards = shards;
    Write(checkpoint);
    AwaitClockTick();
  }

  // Calls `change` once so many layers have been loaded.
  absl::Status LoadAnd(int64_t layers_done, const std::function<void()>& change) const {
    const auto progress = [&](const LoadProgress& now) {
      if (now.layers_done == layers_done) change();
    };
    return LoadModel(dir_, *cpu_, {.progress = progress}).status();
  }

  const std::unique_ptr<Device> cpu_ = Device::Open(test::ModuleDir(), "cpu").value();
};

class EachChangeTest : public ChangingFilesTest, public testing::WithParamInterface<Change> {};

TEST_P(EachChangeTest, FailsTheLoad) {
  for (const int64_t layers_done : {0, 1, 2}) {
    WriteLayers(1);
    EXPECT_THAT(LoadAnd(layers_done, [&] { GetParam().make(weights_); }),
                IsAbout(weights_, GetParam().error));
  }
  for (const char* name :
       {"config.json", "model.safetensors.index.json", "model-00002-of-00003.safetensors"}) {
    WriteLayers(3);
    EXPECT_THAT(LoadAnd(1, [&] { GetParam().make(dir_ / name); }),
                IsAbout(dir_ / name, GetParam().error));
  }
}

TEST_P(EachChangeTest, FailsTheFingerprint) {
  WriteLayers(1);
  ASSERT_OK_AND_ASSIGN(const Checkpoint checkpoint, Checkpoint::Open(dir_));
  GetParam().make(weights_);
  EXPECT_THAT(absl::StatusOr<std::string>(checkpoint.Fingerprint()),
              IsAbout(weights_, GetParam().error));
}

INSTANTIATE_TEST_SUITE_P(, EachChangeTest, testing::ValuesIn(kChanges),
                         [](const auto& info) { return info.param.name; });

TEST_F(ChangingFilesTest, TruncatedUnderAModuleAndThenRestored) {
  static fs::path file;
  static ExpertdModule real;
  file = weights_;
  real = cpu_->module();
  ExpertdModule module = real;
  module.store_expert = [](ExpertdExperts* experts, int64_t index,
                           const ExpertdExpertSource* source, ExpertdError* error) {
    const std::string bytes = test::ReadFile(file);
    fs::resize_file(file, 0);
    ExpertdCode code = EXPERTD_OK;
    std::thread([&] { code = real.store_expert(experts, index, source, error); }).join();
    test::WriteFile(file, bytes);
    return code;
  };
  ASSERT_OK_AND_ASSIGN(const auto device, Device::Open(module, 0));
  WriteLayers(1);
  EXPECT_THAT(LoadModel(dir_, *device), IsAbout(weights_, "was changed"));
  EXPECT_OK(LoadModel(dir_, *cpu_));
}

TEST_F(ChangingFilesTest, TheChangeIsNamedAndNotTheBadWeightsThatItBrings) {
  WriteLayers(1);
  const auto spoil = [&](const LoadProgress&) {
    test::WriteFile(weights_, std::string(fs::file_size(weights_), '\x7e'));  // Too large for f16.
  };
  EXPECT_THAT(LoadModel(dir_, *cpu_, {.dtype = EXPERTD_F16, .progress = spoil}),
              IsAbout(weights_, "was changed"));
}

TEST_F(ChangingFilesTest, ALinkThatIsPointedElsewhere) {
  WriteLayers(1);
  fs::rename(weights_, dir_ / "old");
  fs::copy_file(dir_ / "old", dir_ / "new");
  fs::create_symlink("old", weights_);
  const auto repoint = [&] {
    fs::remove(weights_);
    fs::create_symlink("new", weights_);
  };
  EXPECT_THAT(LoadAnd(1, repoint), IsAbout(weights_, "was replaced"));
}

TEST_F(ChangingFilesTest, AWriterThatHasNotFinished) {
  WriteLayers(1);
  std::fstream writer;
  const int fd = open(weights_.c_str(), O_RDONLY);
  const bool has_leases = fcntl(fd, F_SETLEASE, F_RDLCK) == 0;
  close(fd);
  if (!has_leases) GTEST_SKIP() << "this file system cannot tell of writers";
  EXPECT_THAT(LoadAnd(1, [&] { writer.open(weights_); }),
              IsAbout(weights_, "was opened for writing"));
  EXPECT_THAT(DescribeModel(dir_), IsAbout(weights_, "is open for writing"));
  writer.close();
  EXPECT_OK(DescribeModel(dir_));
}

TEST_F(ChangingFilesTest, ReadersAndOtherFilesDoNotMatter) {
  WriteLayers(1);
  std::ifstream reader(weights_);
  EXPECT_OK(LoadAnd(1, [&] { test::WriteFile(dir_ / "README.md", test::ReadFile(weights_)); }));
}

TEST_F(ChangingFilesTest, ABusErrorElsewhereStillEndsTheProcess) {
  WriteLayers(1);
  ASSERT_OK_AND_ASSIGN(const Checkpoint checkpoint, Checkpoint::Open(dir_));
  const int empty = memfd_create("empty", 0);
  void* const page = mmap(nullptr, 1, PROT_READ, MAP_SHARED, empty, 0);
  ASSERT_NE(page, MAP_FAILED);
  EXPECT_DEATH(_exit(*static_cast<volatile char*>(page)), "");
  munmap(page, 1);
  close(empty);
}

TEST_F(ChangingFilesTest, AnNpyFileThatIsOverwritten) {
  constexpr int kBytes = 1 << 20;
  const std::string header = "{'descr': '|u1', 'fortran_order': False, 'shape': (1048576,), }\n";
  const fs::path file = temp_.path() / "ids.npy";
  test::WriteFile(file, std::string("\x93NUMPY\1\0", 8) + static_cast<char>(header.size()) + '\0' +
                            header + std::string(kBytes, 1));
  ASSERT_OK(cli::ReadNpy(file));
  AwaitClockTick();

  // inotify signals this thread as its first read() returns, and the handler writes near the end.
  static int writer;
  writer = open(file.c_str(), O_WRONLY);
  const auto replaced =
      std::signal(SIGIO, [](int) { std::ignore = pwrite(writer, "2", 1, kBytes); });
  const int watcher = inotify_init();
  const f_owner_ex thread = {F_OWNER_TID, gettid()};
  ASSERT_EQ(fcntl(watcher, F_SETOWN_EX, &thread), 0);
  ASSERT_EQ(fcntl(watcher, F_SETFL, O_ASYNC), 0);
  ASSERT_GE(inotify_add_watch(watcher, file.c_str(), IN_ACCESS | IN_ONESHOT), 0);
  EXPECT_THAT(cli::ReadNpy(file).status(), IsAbout(file, "was changed"));
  close(watcher);
  close(writer);
  std::signal(SIGIO, replaced);
}

}  // namespace
}  // namespace expertd::service
