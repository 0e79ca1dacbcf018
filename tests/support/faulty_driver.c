/* A Vulkan driver that passes every call on to REAL_DRIVER, but for the faults that the environment asks for:
 *
 *   LOST_ONCE_THERE_IS=PATH   the device is lost as soon as that file exists
 *   DEVICE_BYTES=N            it has so much memory
 *   DROPS_GRIDS_OF=N          a dispatch of so many workgroups or more loses its last
 */

#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OUT_OF_DEVICE_MEMORY = -2, DEVICE_LOST = -4, MAX_ALLOCATIONS = 4096 };

typedef void *(*Lookup)(void *, const char *);

/* The start of VkMemoryAllocateInfo. */
typedef struct {
    int32_t type;
    const void *next;
    uint64_t bytes;
} Wanted;

static Lookup real_device_lookup;
static int (*real_wait)(void *, const void *, uint64_t);
static int (*real_allocate)(void *, const Wanted *, const void *, uint64_t *);
static void (*real_free)(void *, uint64_t, const void *);
static void (*real_dispatch)(void *, uint32_t, uint32_t, uint32_t);

static struct {
    uint64_t memory, bytes;
} allocations[MAX_ALLOCATIONS];

static uint64_t setting(const char *name) {
    return getenv(name) ? strtoull(getenv(name), NULL, 10) : UINT64_MAX;
}

static int wait_semaphores(void *device, const void *semaphores, uint64_t timeout) {
    const char *path = getenv("LOST_ONCE_THERE_IS");
    return path && access(path, F_OK) == 0 ? DEVICE_LOST : real_wait(device, semaphores, timeout);
}

/* wgpu makes these two calls under one lock. */
static int allocate_memory(void *device, const Wanted *wanted, const void *allocator, uint64_t *memory) {
    uint64_t held = 0;
    int spare = 0;
    for (int at = 0; at < MAX_ALLOCATIONS; at++) {
        held += allocations[at].bytes;
        spare = allocations[at].bytes ? spare : at;
    }
    if (held + wanted->bytes > setting("DEVICE_BYTES")) return OUT_OF_DEVICE_MEMORY;
    int result = real_allocate(device, wanted, allocator, memory);
    allocations[spare].memory = *memory;
    allocations[spare].bytes = result == 0 ? wanted->bytes : 0;
    return result;
}

static void free_memory(void *device, uint64_t memory, const void *allocator) {
    for (int at = 0; at < MAX_ALLOCATIONS; at++) {
        if (allocations[at].memory == memory) allocations[at].bytes = 0;
    }
    real_free(device, memory, allocator);
}

static void dispatch(void *commands, uint32_t x, uint32_t y, uint32_t z) {
    real_dispatch(commands, x >= setting("DROPS_GRIDS_OF") ? x - 1 : x, y, z);
}

#define WRAP(wanted, real, own)                    \
    if (found && strcmp(name, wanted) == 0) {      \
        *(void **)&real = found;                   \
        return (void *)own;                        \
    }

static void *device_lookup(void *device, const char *name) {
    void *found = real_device_lookup(device, name);
    WRAP("vkWaitSemaphores", real_wait, wait_semaphores)
    WRAP("vkAllocateMemory", real_allocate, allocate_memory)
    WRAP("vkFreeMemory", real_free, free_memory)
    WRAP("vkCmdDispatch", real_dispatch, dispatch)
    return found;
}

static void *real(const char *name) {
    return dlsym(dlopen(getenv("REAL_DRIVER"), RTLD_NOW), name);
}

int vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    return ((int (*)(uint32_t *))real(__func__))(version);
}

void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
    void *found = ((Lookup)real(__func__))(instance, name);
    WRAP("vkGetDeviceProcAddr", real_device_lookup, device_lookup)
    return found;
}
