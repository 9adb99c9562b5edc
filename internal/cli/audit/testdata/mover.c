// For each byte on its input, moves known amounts by each kind of call, on a thread of its own, and
// then answers with a byte. As with the real driver, device memory is a mapping without access rights.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

int cuMemcpyAsync(void *, void *, size_t), cuMemcpyHtoD_v2_ptds(void *, void *, size_t);
int cuMemcpy2DAsync_v2(void *), cuMemcpy3D_v2(void *), cuMemcpyBatchAsync(void);

// As in cuda.h.
struct place { size_t type; void *host, *device, *array; };
struct copy2d { size_t x, y; struct place from; size_t pitch, to_x, to_y; struct place to; size_t to_pitch, width, height; };
struct copy3d { size_t at[4]; struct place from; size_t more[3], to_at[4]; struct place to; size_t to_more[3], width, height, depth; };
enum { HOST = 1, DEVICE, ARRAY };

static char host[4096], *device;
static int pair[2], zero;

static void *move(void *unused) {
  struct iovec parts[] = {{host, 100}, {host, 20}, {host, 3}};
  struct mmsghdr messages[3] = {0};
  for (int i = 0; i < 3; i++) messages[i].msg_hdr = (struct msghdr){.msg_iov = &parts[i], .msg_iovlen = 1};
  if (sendmmsg(pair[0], messages, 3, 0) != 3 || recvmmsg(pair[1], messages, 3, 0, 0) != 3) abort();
  if (send(pair[0], host, 1000, 0) != 1000 || recv(pair[1], host, 600, 0) != 600) abort();
  if (readv(zero, parts, 2) != 120 || write(zero, host, 4000) != 4000 || write(-1, host, 4000) != -1) abort();

  cuMemcpyAsync(device, host, 1);
  cuMemcpyHtoD_v2_ptds(device, host, 20);
  cuMemcpyAsync(host, device, 300);
  cuMemcpyAsync(device, device + 4096, 4000);
  cuMemcpyAsync(host, host, 7);
  cuMemcpy2DAsync_v2(&(struct copy2d){.from = {HOST, .host = host}, .to = {DEVICE, .device = device}, .width = 50, .height = 10});
  cuMemcpy3D_v2(&(struct copy3d){.from = {ARRAY}, .to = {HOST, .host = host}, .width = 20, .height = 30, .depth = 10});
  cuMemcpyBatchAsync();
  return 0;
}

int main(void) {
  device = (char *)mmap(0, 8 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + (4 << 20);
  zero = open("/dev/zero", O_RDWR);
  if (socketpair(AF_UNIX, SOCK_DGRAM, 0, pair)) abort();
  for (char c; read(0, &c, 1) == 1;) {
    pthread_t thread;
    if (pthread_create(&thread, 0, move, 0) || pthread_join(thread, 0) || write(1, &c, 1) != 1) abort();
  }
}
