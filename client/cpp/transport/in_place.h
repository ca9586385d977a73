// Which calls write in place: to regions, which their caller may use again as soon as they return.
// Such a call is not over when its caller gives up, but only when the daemon has stopped.

#ifndef EXPERTD_CLIENT_CPP_TRANSPORT_IN_PLACE_H_
#define EXPERTD_CLIENT_CPP_TRANSPORT_IN_PLACE_H_

namespace expertd::v1 {
class ExecuteRequest;
}

namespace expertd {
inline namespace api {

// While it lives, this thread's calls may have outputs in staging regions alone. The caller never
// uses those again after giving up, so a call need not wait for the daemon to stop writing them.
class StagedOutputsScope {
 public:
  explicit StagedOutputsScope(bool staged);
  StagedOutputsScope(const StagedOutputsScope&) = delete;
  StagedOutputsScope& operator=(const StagedOutputsScope&) = delete;
  ~StagedOutputsScope();

 private:
  const bool outer_;
};

bool OutputsAreStaged();
bool WritesInPlace(const v1::ExecuteRequest& request);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_TRANSPORT_IN_PLACE_H_
