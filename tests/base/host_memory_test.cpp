#include "base/host_memory.h"

#include "base/expect_error.h"
#include "base/files.h"
#include "base/scratch_folder.h"

namespace quench {
namespace {

class HostMemoryTest : public testing::Test {
 protected:
  HostMemoryTest() {
    write("proc/meminfo",
          "MemTotal: 100 kB\nMemAvailable: 60 kB\nHugePages_Free: 0\nSwapTotal: 0 kB\n");
  }

  void write(const std::string& name, std::string_view text) const {
    make_folder((root / name).parent_path());
    write_file(root / name, text);
  }

  ScratchFolder root;
};

TEST_F(HostMemoryTest, IsTheMachinesIfNoGroupHasALimit) {
  write("sys/fs/cgroup/memory.max", "max\n");
  EXPECT_THAT(host_memory(root.path()), testing::FieldsAre(102400, 61440));
  EXPECT_THAT(host_memory(root / "absent"), testing::FieldsAre(SIZE_MAX, SIZE_MAX));
}

TEST_F(HostMemoryTest, AnOuterGroupLimitsItAndItsFileCacheIsAvailable) {
  write("proc/self/cgroup", "0::/pod/server\n");
  write("sys/fs/cgroup/pod/memory.max", "5000\n");
  write("sys/fs/cgroup/pod/memory.current", "4900\n");
  write("sys/fs/cgroup/pod/memory.stat", "anon 1900\nfile 3000\n");
  EXPECT_THAT(host_memory(root.path()), testing::FieldsAre(5000, 3100));
}

TEST_F(HostMemoryTest, OlderGroupsLimitItToo) {
  write("proc/self/cgroup", "5:cpu:/\n4:memory:/job\n");
  write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "5000\n");
  write("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "1000\n");
  EXPECT_THAT(host_memory(root.path()), testing::FieldsAre(5000, 4000));
}

TEST(Allocation, IsRefusedBeforeTheKernelWouldHaveToKill) {
  // None of this is touched, so the kernel itself would grant it all.
  const size_t piece = std::max(host_memory().total / 16, size_t{64} << 20U);
  std::vector<Bytes> pieces;
  const auto take_too_much = [&] {
    while (pieces.size() < 17) pieces.push_back(Bytes::allocate(piece));
  };
  EXPECT_ERROR(take_too_much(), fmt::format("could not allocate {} bytes, with", piece));
  pieces.clear();
  EXPECT_EQ(Bytes::allocate(size_t{64} << 20U).size(), size_t{64} << 20U);
}

}  // namespace
}  // namespace quench
