// Stands in for NVIDIA's libraries, so that the real onnxruntime-gpu runs on a machine with no GPU.
//
// Device memory is a range of addresses that the host cannot touch. Its contents lie in a file at the same offsets, so
// they are not resident memory. Allocations are counted and copies move bytes, but kernels do nothing.
// cuda.sh adds a function that only reports success for each other symbol that onnxruntime needs.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver_types.h"

#define DEVICE_BYTES ((size_t)4 << 30)
#define ADDRESS_BYTES ((size_t)1 << 42)
#define PAGE 4096

// The checks read these through ctypes.
size_t stand_in_used, stand_in_peak, stand_in_allocations;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char *device;
static int contents;
static size_t next_offset; // Addresses are never used twice, so a freed tensor reads as zeros.

__attribute__((constructor)) static void start(void) {
    device = mmap(NULL, ADDRESS_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    contents = memfd_create("device", MFD_CLOEXEC);
    if (device == MAP_FAILED || ftruncate(contents, ADDRESS_BYTES)) abort();
}

static int is_on_device(const char *address) { return address >= device && address < device + ADDRESS_BYTES; }

static size_t in_pages(size_t nbytes) { return (nbytes + PAGE - 1) / PAGE * PAGE; }

// Memory. The page before each block holds its size.

int cudaMalloc(void **address, size_t nbytes) {
    pthread_mutex_lock(&lock);
    int fits = stand_in_used + nbytes <= DEVICE_BYTES;
    if (fits) {
        pwrite(contents, &nbytes, sizeof nbytes, next_offset);
        *address = device + next_offset + PAGE;
        next_offset += PAGE + in_pages(nbytes);
        stand_in_used += nbytes;
        stand_in_allocations++;
        if (stand_in_used > stand_in_peak) stand_in_peak = stand_in_used;
    }
    pthread_mutex_unlock(&lock);
    return fits ? cudaSuccess : cudaErrorMemoryAllocation;
}

int cudaFree(char *address) {
    if (!address) return cudaSuccess;
    size_t nbytes, offset = address - device - PAGE;
    pthread_mutex_lock(&lock);
    pread(contents, &nbytes, sizeof nbytes, offset);
    fallocate(contents, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, PAGE + in_pages(nbytes));
    stand_in_used -= nbytes;
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

int cudaMemcpy(char *target, const char *source, size_t nbytes, int kind) {
    char piece[16 * PAGE];
    for (size_t done = 0; done < nbytes; done += sizeof piece) {
        size_t count = nbytes - done < sizeof piece ? nbytes - done : sizeof piece;
        if (is_on_device(source)) pread(contents, piece, count, source + done - device);
        else memcpy(piece, source + done, count);
        if (is_on_device(target)) pwrite(contents, piece, count, target + done - device);
        else memcpy(target + done, piece, count);
    }
    return cudaSuccess;
}

int cudaMemcpyAsync(char *target, const char *source, size_t nbytes, int kind, void *stream) {
    return cudaMemcpy(target, source, nbytes, kind);
}

int cudaMallocHost(void **address, size_t nbytes) { return posix_memalign(address, PAGE, nbytes); }

int cudaFreeHost(void *address) {
    free(address);
    return cudaSuccess;
}

// Handles, which only need not to be null.

#define MAKES_HANDLE(name)        \
    int name(void **handle) {     \
        *handle = &stand_in_used; \
        return cudaSuccess;       \
    }

MAKES_HANDLE(cublasCreate_v2)
MAKES_HANDLE(cublasLtCreate)
MAKES_HANDLE(cudaEventCreate)
MAKES_HANDLE(cudaEventCreateWithFlags)
MAKES_HANDLE(cudaStreamCreate)
MAKES_HANDLE(cudaStreamCreateWithFlags)

void *__cudaRegisterFatBinary(void *binary) { return &device; }

int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *argument) {
    function(argument);
    return cudaSuccess;
}

// Questions about the one device.

#define ANSWERS(name, value, ...) \
    int name(__VA_ARGS__) {       \
        *answer = value;          \
        return cudaSuccess;       \
    }

ANSWERS(cudaGetDeviceCount, 1, int *answer)
ANSWERS(cudaGetDevice, 0, int *answer)
ANSWERS(cudaDriverGetVersion, 13000, int *answer)
ANSWERS(cudaRuntimeGetVersion, 13000, int *answer)
ANSWERS(cudaStreamIsCapturing, 0, void *stream, int *answer)
ANSWERS(cublasGetMathMode, 0, void *handle, int *answer)
ANSWERS(cuDeviceGetCount, 1, int *answer)
ANSWERS(cuDeviceGet, 0, int *answer)
ANSWERS(cuDeviceGetAttribute, 0, int *answer)
ANSWERS(cuDeviceTotalMem_v2, DEVICE_BYTES, size_t *answer)
ANSWERS(cuDeviceGetPCIBusId, 0, char *answer)
ANSWERS(nvmlDeviceGetHandleByPciBusId_v2, &device, char *bus, void **answer)
ANSWERS(cudaDeviceGetAttribute,
        which == cudaDevAttrComputeCapabilityMajor ? 8 : which == cudaDevAttrComputeCapabilityMinor ? 0 : 1024,
        int *answer, int which)

const char *cudaGetErrorName(int error) { return "cudaError"; }

const char *cudaGetErrorString(int error) { return error == cudaErrorMemoryAllocation ? "out of memory" : "unknown"; }

int cuInit(unsigned flags) { return cudaSuccess; }

int nvmlInitWithFlags(unsigned flags) { return cudaSuccess; }

int cuDeviceGetName(char *name, int room) {
    strncpy(name, "a stand-in", room);
    return cudaSuccess;
}

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *total_bytes = DEVICE_BYTES;
    *free_bytes = DEVICE_BYTES - stand_in_used;
    return cudaSuccess;
}

int nvmlDeviceGetMemoryInfo(void *handle, size_t total_free_used[3]) {
    total_free_used[2] = stand_in_used;
    return cudaMemGetInfo(&total_free_used[1], &total_free_used[0]);
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int index) {
    *properties = (struct cudaDeviceProp){
        .name = "a stand-in",
        .major = 8,
        .totalGlobalMem = DEVICE_BYTES,
        .multiProcessorCount = 16,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {0x7fffffff, 0xffff, 0xffff},
        .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = 96 << 10,
        .sharedMemPerMultiprocessor = 96 << 10,
    };
    return cudaSuccess;
}
