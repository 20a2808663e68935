// Preloaded into a server, this moves its wall clock by the seconds in the file `clock`.
//
// libfaketime does not start beside the shared jemalloc of Debian's Redis and Valkey.

#include <fcntl.h>
#include <stdlib.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static struct timespec moved_time(void) {
  char seconds[32] = "";
  int file = open("clock", O_RDONLY);
  if (file < 0 || read(file, seconds, sizeof seconds - 1) < 0) abort();
  close(file);

  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  now.tv_sec += atol(seconds);
  return now;
}

int gettimeofday(struct timeval *restrict result, void *restrict zone) {
  struct timespec now = moved_time();
  *result = (struct timeval){now.tv_sec, now.tv_nsec / 1000};
  return 0;
}

time_t time(time_t *result) {
  time_t now = moved_time().tv_sec;
  if (result) *result = now;
  return now;
}
