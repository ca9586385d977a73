#include "client/cli/measure.h"

#include <sys/prctl.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <system_error>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/base/macros.h"

namespace expertd::cli {
namespace {

using Clock = std::chrono::steady_clock;

// A report costs time, so only these calls ask for one, and the percentiles leave them out.
constexpr int64_t kReportEvery = 7;

// In microseconds.
struct Samples {
  std::vector<double> whole;
  std::vector<double> queued;
  std::vector<double> on_device;
  std::vector<double> in_door;
  int64_t batch_calls = 0;
};

struct Race {
  const Pace& pace;
  Clock::time_point began = Clock::now();
  std::atomic<bool> over = false;
};

absl::Status Drive(const Workload& workload, CallOptions options, Race& race, Samples& samples) {
  prctl(PR_SET_TIMERSLACK, 1);  // Else each gap is 50 microseconds longer.
  for (int64_t turn = 1; !race.over || samples.whole.empty(); ++turn) {
    options.report = turn % kReportEvery == 1;
    const Clock::time_point began = Clock::now();
    const Client::Result report = workload.call(turn, options);
    const Clock::time_point ended = Clock::now();
    if (!report.ok()) return report.status();
    const absl::Duration took = absl::FromChrono(ended - began);
    if (options.report) {
      samples.queued.push_back(absl::ToDoubleMicroseconds(report->queued));
      samples.on_device.push_back(absl::ToDoubleMicroseconds(report->on_device));
      samples.in_door.push_back(
          absl::ToDoubleMicroseconds(took - report->queued - report->on_device));
      samples.batch_calls += report->batch_calls;
    } else {
      samples.whole.push_back(absl::ToDoubleMicroseconds(took));
    }
    if (std::ssize(samples.whole) == race.pace.calls ||
        absl::FromChrono(ended - race.began) > race.pace.duration) {
      race.over = true;
    }
    absl::SleepFor(race.pace.gap);
  }
  return absl::OkStatus();
}

std::vector<double> Sorted(const std::vector<Samples>& clients,
                           std::vector<double> Samples::* member) {
  std::vector<double> all;
  for (const Samples& client : clients) {
    all.insert(all.end(), (client.*member).begin(), (client.*member).end());
  }
  std::ranges::sort(all);
  return all;
}

double Percentile(const std::vector<double>& sorted, int percent) {
  return sorted[sorted.size() * percent / 100];
}

}  // namespace

absl::Status Measure(const std::vector<Workload>& workloads, const CallOptions& options,
                     const Pace& pace, Timing& timing) {
  CallOptions warming = options;
  warming.report = true;
  for (const Workload& workload : workloads) {
    const Client::Result report = workload.call(0, warming);
    if (!report.ok()) return report.status();
    const bool mixed = &workload != workloads.data() && timing.report.door != report->door;
    timing.report = *report;
    if (mixed) timing.report.door = Door::kAuto;
  }

  std::vector<Samples> clients(workloads.size());
  std::vector<absl::Status> statuses(workloads.size());
  Race race = {pace};
  std::vector<std::jthread> threads;
  threads.reserve(workloads.size());
  try {
    for (size_t i = 0; i < workloads.size(); ++i) {
      threads.emplace_back([&, i] {
        statuses[i] = Drive(workloads[i], options, race, clients[i]);
        race.over = true;
      });
    }
  } catch (const std::system_error& error) {
    race.over = true;
    return absl::ResourceExhaustedError(absl::StrCat("cannot start a thread for client ",
                                                     threads.size() + 1, " of ", workloads.size(),
                                                     ": ", error.what()));
  }
  threads.clear();
  const double seconds = std::chrono::duration<double>(Clock::now() - race.began).count();
  for (const absl::Status& status : statuses) EXPERTD_CLIENT_TRY(status);

  const std::vector<double> whole = Sorted(clients, &Samples::whole);
  const std::vector<double> queued = Sorted(clients, &Samples::queued);
  timing.calls = std::ssize(whole);
  timing.p50_us = Percentile(whole, 50);
  timing.p99_us = Percentile(whole, 99);
  timing.calls_per_s = (whole.size() + queued.size()) / seconds;
  timing.gb_per_s = workloads.front().bytes / timing.p50_us / 1e3;
  timing.queued_us = Percentile(queued, 50);
  timing.device_us = Percentile(Sorted(clients, &Samples::on_device), 50);
  timing.door_us = Percentile(Sorted(clients, &Samples::in_door), 50);
  for (const Samples& client : clients) timing.batch_calls += client.batch_calls;
  timing.batch_calls /= queued.size();
  return absl::OkStatus();
}

}  // namespace expertd::cli
