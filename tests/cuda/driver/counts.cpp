// What a process has asked of the driver, in a mapped file that any process can read at any moment.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>

#include "double.h"

namespace {

// counts.rs reads these.
struct Entry {
  char name[56];
  size_t value;
};
constexpr size_t MOST_ENTRIES = 1024;

Entry* map_entries() {
  std::string path = temporary_folder() + "/cuda-counts-" + std::to_string(getpid());
  int fd = open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  REQUIRE(fd >= 0 && ftruncate(fd, MOST_ENTRIES * sizeof(Entry)) == 0, "cannot make " + path);
  void* entries = mmap(nullptr, MOST_ENTRIES * sizeof(Entry), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  return close(fd), (Entry*)entries;
}

}  // namespace

void count(const std::string& name, size_t amount) {
  std::lock_guard lock(driver);
  static Entry* entries = map_entries();
  static auto& places = *new std::map<std::string, size_t>;
  auto [found, is_new] = places.emplace(name, places.size());
  REQUIRE(found->second < MOST_ENTRIES && name.size() < sizeof entries->name, "no room for a count");
  if (is_new) strcpy(entries[found->second].name, name.c_str());
  entries[found->second].value += amount;
}
