// As much of CUDA's driver as IREE and kpad use. Every call ends before it returns.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct { const char *module, *name; } Function;
typedef struct {
  Function function;
  size_t used;
  unsigned grid[3], block[3], shared_bytes;
  uint64_t arguments[256];
} Request;

static int interpreter;  // a socket to its process
static char *memory;  // never reused, and filled with NaN, so that a read of what nothing wrote shows
static size_t used;

// A process that is forked after this call shares the memory.
char *set_up(int socket) {
  interpreter = socket;
  int flags = MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE;
  return memory = mmap(0, (size_t)1 << 35, PROT_READ | PROT_WRITE, flags, -1, 0);
}

static int succeed(void) { return 0; }
static int new_handle(void **handle) { *handle = &used; return 0; }

int cuGetProcAddress(const char *name, void **function) {
  Dl_info self;
  dladdr(&used, &self);
  *function = dlsym(dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD), name);
  if (!*function) *function = strstr(name, "Create") ? (void *)new_handle : (void *)succeed;
  return 0;
}

int cuGetErrorString(int status, const char **text) { *text = "the emulation failed"; return 0; }
int cuGetErrorName(int status, const char **text) { return cuGetErrorString(status, text); }
int cuDriverGetVersion(int *version) { *version = 12000; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device) { *device = 0; return 0; }
int cuDeviceGetName(char *name, int size) { snprintf(name, size, "emulator"); return 0; }
int cuDevicePrimaryCtxRetain(void **context) { return new_handle(context); }
int cuCtxSetCurrent(void) { return 0; }
int cuStreamSynchronize(void) { return 0; }

int cuDeviceGetAttribute(int *value, int attribute) {
  enum { BLOCK_X = 2, BLOCK_Z = 4, MAJOR_VERSION = 75, SHARED_BYTES = 97 };
  *value = attribute >= BLOCK_X && attribute <= BLOCK_Z ? 1024
           : attribute == MAJOR_VERSION                 ? 8
           : attribute == SHARED_BYTES                  ? 99 << 10
                                                        : 0;
  return 0;
}

int cuMemAlloc(void **start, size_t size) {
  size = (size + 511) / 256 * 256;
  *start = memset(memory + __atomic_fetch_add(&used, size, __ATOMIC_RELAXED), 0xff, size);
  return 0;
}
int cuMemAllocManaged(void **start, size_t size) { return cuMemAlloc(start, size); }
int cuMemHostAlloc(void **start, size_t size) { return cuMemAlloc(start, size); }
int cuMemHostGetDevicePointer(void **device, void *host) { *device = host; return 0; }

int cuMemcpyAsync(void *to, void *from, size_t size) { memmove(to, from, size); return 0; }
int cuMemcpyHtoDAsync(void *to, void *from, size_t size) { return cuMemcpyAsync(to, from, size); }
int cuMemcpyHtoD_v2(void *to, void *from, size_t size) { return cuMemcpyAsync(to, from, size); }
int cuMemcpyDtoH_v2(void *to, void *from, size_t size) { return cuMemcpyAsync(to, from, size); }

#define FILL(bits)                                                              \
  int cuMemsetD##bits##Async(uint##bits##_t *to, uint##bits##_t x, size_t n) { \
    while (n--) to[n] = x;                                                      \
    return 0;                                                                   \
  }
FILL(8) FILL(16) FILL(32)

static char *shared_copy(const char *text) {
  void *copy;
  cuMemAlloc(&copy, strlen(text) + 1);
  return strcpy(copy, text);
}

int cuModuleLoadDataEx(char **module, const char *text) { *module = shared_copy(text); return 0; }

int cuModuleGetFunction(Function **function, const char *module, const char *name) {
  *(*function = malloc(sizeof(Function))) = (Function){module, shared_copy(name)};
  return 0;
}

int cuLaunchKernel(Function *f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, void *stream, uint64_t **arguments) {
  Request request = {*f, used, {gx, gy, gz}, {bx, by, bz}, shared};
  char start[512], status = 1;
  snprintf(start, sizeof start, ".entry %s(", f->name);
  const char *text = strstr(f->module, start), *end = strchr(text, ')');
  for (int n = 0; (text = strstr(text + 1, ".param ")) && text < end; n++)
    request.arguments[n] = *arguments[n];
  if (write(interpreter, &request, sizeof request) > 0) read(interpreter, &status, 1);
  return status;
}

int cuLaunchHostFunc(void *stream, void (*function)(void *), void *data) {
  function(data);
  return 0;
}
