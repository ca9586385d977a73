#include "service/observe/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <mutex>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace expertd::service {

struct LayerCounts {
  prometheus::Labels labels;
  std::vector<double> tokens;  // By expert.
  double sampled_ids = 0;
};

namespace {

using prometheus::Counter;
using prometheus::Histogram;
using prometheus::MetricFamily;
using prometheus::MetricType;

const Histogram::BucketBoundaries kSeconds = {2e-6, 5e-6, 1e-5, 2e-5, 5e-5, 1e-4, 2e-4,
                                              5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02, 0.05,
                                              0.1,  0.2,  0.5,  1,    5,    30};
const Histogram::BucketBoundaries kBatchSizes = {1, 2, 3, 4, 6, 8, 12, 16};

double ToSeconds(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

prometheus::ClientMetric& AddSeries(MetricFamily& family, const Labels& labels) {
  prometheus::ClientMetric& metric = family.metric.emplace_back();
  for (const auto& [name, value] : labels) metric.label.push_back({name, value});
  return metric;
}

void AddExpertFamilies(const std::map<const ExpertdExperts*, LayerCounts>& layers,
                       std::vector<MetricFamily>& families) {
  if (layers.empty()) return;
  MetricFamily tokens = {"expertd_expert_tokens_total",
                         "Tokens routed to the expert, from a sample", MetricType::Counter};
  MetricFamily sampled = {"expertd_expert_sampled_ids_total", "The size of the layer's sample",
                          MetricType::Counter};
  for (const auto& [experts, layer] : layers) {
    AddSeries(sampled, layer.labels).counter.value = layer.sampled_ids;
    Labels labels = layer.labels;
    for (size_t expert = 0; expert < layer.tokens.size(); ++expert) {
      labels["expert"] = absl::StrCat(expert);
      AddSeries(tokens, labels).counter.value = layer.tokens[expert];
    }
  }
  families.push_back(std::move(tokens));
  families.push_back(std::move(sampled));
}

}  // namespace

class Metrics::Op {
 public:
  Labels labels;
  Counter* calls = nullptr;
  // The device's series are made at the op's first run, since most RPCs never reach a device.
  std::once_flag ran;
  Histogram* queued = nullptr;
  Histogram* on_device = nullptr;
  Histogram* batch = nullptr;
  Counter* tokens = nullptr;
};

struct Metrics::State {
  prometheus::Family<Counter>& NewCounter(const char* name, const char* help) {
    return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
  }
  prometheus::Family<Histogram>& NewHistogram(const char* name, const char* help) {
    return prometheus::BuildHistogram().Name(name).Help(help).Register(registry);
  }

  std::vector<MetricFamily> Collect() const {
    std::vector<MetricFamily> families = registry.Collect();
    std::unique_lock lock(layers_mutex);
    const auto counts = layers;  // A copy, so that no call waits while the labels are made.
    lock.unlock();
    AddExpertFamilies(counts, families);
    for (const Sample& sample : read_samples()) {
      const bool counter = sample.name.ends_with("_total");
      if (families.empty() || families.back().name != sample.name) {
        families.push_back(
            {sample.name, sample.help, counter ? MetricType::Counter : MetricType::Gauge});
      }
      prometheus::ClientMetric& series = AddSeries(families.back(), sample.labels);
      (counter ? series.counter.value : series.gauge.value) = sample.value;
    }
    return families;
  }

  prometheus::Registry registry;
  prometheus::Family<Counter>& calls = NewCounter("expertd_calls_total", "Calls answered");
  prometheus::Family<Counter>& mapped =
      NewCounter("expertd_mapped_calls_total", "Of the calls, those that frontends launched");
  prometheus::Family<Counter>& errors = NewCounter("expertd_errors_total", "Calls that failed");
  prometheus::Family<Counter>& tokens =
      NewCounter("expertd_tokens_total", "Rows that calls ran on");
  prometheus::Family<Counter>& busy =
      NewCounter("expertd_device_busy_seconds_total", "Time in which the device had a batch");
  prometheus::Family<Histogram>& queued =
      NewHistogram("expertd_queue_seconds", "A call's wait for its device");
  prometheus::Family<Histogram>& on_device =
      NewHistogram("expertd_device_seconds", "The device's time for a call's batch");
  prometheus::Family<Histogram>& batch =
      NewHistogram("expertd_batch_calls", "The calls in a call's batch");

  std::function<std::vector<Sample>()> read_samples;
  // They are not in the registry, which takes quadratic time to remove a model's series.
  mutable std::mutex layers_mutex;
  std::map<const ExpertdExperts*, LayerCounts> layers;  // Guarded by layers_mutex.

  std::mutex mutex;  // Guards both.
  std::map<std::string, Op, std::less<>> ops;
  std::map<std::string, Counter*> devices;
};

Metrics::Metrics() : state_(std::make_unique<State>()) {}

Metrics::~Metrics() = default;

Metrics::Op& Metrics::Of(absl::string_view name) {
  name = absl::StripSuffix(name, "Request");
  const std::lock_guard lock(state_->mutex);
  if (const auto known = state_->ops.find(name); known != state_->ops.end()) return known->second;
  Op& op = state_->ops[std::string(name)];
  op.labels = {{"op", std::string(name)}};
  op.calls = &state_->calls.Add(op.labels);
  return op;
}

void Metrics::CountCall(Op& op, absl::StatusCode code) {
  op.calls->Increment();
  if (code == absl::StatusCode::kOk) return;
  Labels labels = op.labels;
  labels["code"] = absl::StatusCodeToString(code);
  state_->errors.Add(labels).Increment();
}

void Metrics::CountRun(Op& op, const std::string& device, const JobCost& cost,
                       const Outcome& outcome) {
  State& state = *state_;
  std::call_once(op.ran, [&] {
    op.queued = &state.queued.Add(op.labels, kSeconds);
    op.on_device = &state.on_device.Add(op.labels, kSeconds);
    op.batch = &state.batch.Add(op.labels, kBatchSizes);
    op.tokens = &state.tokens.Add(op.labels);
  });
  op.queued->Observe(ToSeconds(outcome.queued));
  op.on_device->Observe(ToSeconds(outcome.on_device));
  op.batch->Observe(outcome.batch_jobs);
  op.tokens->Increment(cost.tokens);
  {
    const std::lock_guard lock(state.mutex);
    Counter*& busy = state.devices[device];
    if (busy == nullptr) busy = &state.busy.Add({{"device", device}});
    busy->Increment(ToSeconds(outcome.on_device) / outcome.batch_jobs);
  }

  const ExpertSample& sample = outcome.experts;
  if (sample.ids.empty()) return;
  const std::lock_guard lock(state.layers_mutex);
  const auto watched = state.layers.find(cost.experts.handle);
  if (watched == state.layers.end()) return;
  LayerCounts& layer = watched->second;
  for (const int64_t id : sample.ids) {
    if (id < 0 || id >= std::ssize(layer.tokens)) continue;
    layer.tokens[id] += sample.weight;
    ++layer.sampled_ids;
  }
}

void Metrics::CountMapped(Op& op, uint64_t calls, uint64_t tokens, uint64_t failures) {
  op.calls->Increment(calls);
  state_->mapped.Add(op.labels).Increment(calls);
  state_->tokens.Add(op.labels).Increment(tokens);
  if (failures == 0) return;
  Labels labels = op.labels;
  labels["code"] = absl::StatusCodeToString(absl::StatusCode::kInvalidArgument);
  state_->errors.Add(labels).Increment(failures);
}

void Metrics::CountExperts(const ExpertdExperts* experts, absl::Span<const uint64_t> tokens,
                           uint64_t sampled_ids) {
  const std::lock_guard lock(state_->layers_mutex);
  const auto watched = state_->layers.find(experts);
  if (watched == state_->layers.end()) return;
  LayerCounts& layer = watched->second;
  for (size_t expert = 0; expert < tokens.size(); ++expert) layer.tokens[expert] += tokens[expert];
  layer.sampled_ids += sampled_ids;
}

void Metrics::WatchExperts(const ExpertdExperts* experts, const std::string& model, int64_t layer,
                           int64_t count) {
  Labels labels = {{"layer", absl::StrCat(layer)}};
  if (!model.empty()) labels["model"] = model;
  const std::lock_guard lock(state_->layers_mutex);
  state_->layers[experts] = {std::move(labels), std::vector<double>(count)};
}

void Metrics::ForgetExperts(const ExpertdExperts* experts) {
  const std::lock_guard lock(state_->layers_mutex);
  state_->layers.erase(experts);
}

void Metrics::Watch(std::function<std::vector<Sample>()> read) {
  state_->read_samples = std::move(read);
}

std::vector<Sample> Metrics::Collect() const {
  std::vector<Sample> samples;
  for (const MetricFamily& family : state_->Collect()) {
    for (const prometheus::ClientMetric& metric : family.metric) {
      Labels labels;
      for (const auto& [name, value] : metric.label) labels[name] = value;
      if (family.type == MetricType::Histogram) {
        samples.push_back({family.name + "_sum", labels, metric.histogram.sample_sum});
        samples.push_back(
            {family.name + "_count", labels, static_cast<double>(metric.histogram.sample_count)});
      } else {
        const bool gauge = family.type == MetricType::Gauge;
        samples.push_back({family.name, labels, gauge ? metric.gauge.value : metric.counter.value});
      }
    }
  }
  return samples;
}

std::string Metrics::Text() const {
  return prometheus::TextSerializer().Serialize(state_->Collect());
}

}  // namespace expertd::service
