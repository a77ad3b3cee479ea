// Stands in for libcuda.so.1. A launch runs at once, on the calling thread, one program at a time.
#include <cuda.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "machine.h"

typedef struct { u64 row, bits; } Literal;
typedef struct { u64 start, stop; } Extent;

typedef struct {
    const Instruction *instructions;
    const Literal *literals;
    const s32 *parameter_bytes;
    s32 literal_count, parameter_count, rows, threads;
} Kernel;

// Lanes of a warp that stand at the same instruction.
typedef struct { s64 at; u32 lanes; } Group;

typedef struct {
    Warp warp;
    Group groups[LANES];
    int group_count;
} RunningWarp;

enum { FINISHED = -1, SHARED_BYTES = 48 << 10, MOST_THREADS = 1024, POISON = 0xff };

static __thread struct {
    CUcontext context, pushed_over;  // A new thread has none.
    const Kernel *next_kernel;
    const Extent *extents;
    int extent_count;
    u32 shared_bytes;
    const Instruction *instruction;
    char fault[400];
    _Alignas(16) char shared[SHARED_BYTES], nowhere[16];
} state;

// Says what the next cuModuleLoadData loads, since that is given only ptxas's binary.
void executor_will_load(const Kernel *kernel) { state.next_kernel = kernel; }

// For timing the host alone.
static int is_idle;
void executor_run_nothing(void) { is_idle = 1; }

// Says which memory the next launches may touch.
void executor_will_launch(const Extent *extents, int count) {
    state.extents = extents;
    state.extent_count = count;
}

int executor_launches;

static void *refuse(const char *format, ...) {
    if (!*state.fault) {
        va_list values;
        va_start(values, format);
        int length = vsnprintf(state.fault, sizeof state.fault, format, values);
        va_end(values);
        const char *text = state.instruction ? state.instruction->text : "the launch";
        snprintf(state.fault + length, sizeof state.fault - length, ", at `%s`", text);
    }
    return state.nowhere;
}

static void *global(Warp *warp, u64 address, u32 bytes) {
    if (address & (bytes - 1)) return refuse("misaligned %u-byte access to global memory", bytes);
    for (const Extent *e = state.extents; e < state.extents + state.extent_count; e++)
        if (address >= e->start && address < e->stop && bytes <= e->stop - address)
            return (void *)address;
    return refuse("%u-byte access outside the kernel's tensors", bytes);
}

static void *shared(Warp *warp, u64 address, u32 bytes) {
    u32 offset = address;
    if (offset & (bytes - 1)) return refuse("misaligned %u-byte access to shared memory", bytes);
    if ((u64)offset + bytes > state.shared_bytes) return refuse("access outside shared memory");
    return state.shared + offset;
}

static void put(RunningWarp *w, s64 at, u32 lanes) {
    for (int i = 0; i < w->group_count; i++)
        if (w->groups[i].at == at) {
            w->groups[i].lanes |= lanes;
            return;
        }
    if (lanes) w->groups[w->group_count++] = (Group){at, lanes};
}

// Takes out the earliest group that can go on, so that lanes which have parted meet again.
static Group take(RunningWarp *w, const Instruction *code) {
    Group *first = NULL;
    for (Group *g = w->groups; g < w->groups + w->group_count; g++) {
        int waits = code[g->at].kind >= COLLECTIVE && g->lanes != ~0u;
        if (!waits && (!first || g->at < first->at)) first = g;
    }
    if (!first) {
        state.instruction = &code[w->groups->at];
        refuse("only some lanes of a warp arrived");
        return (Group){0, 0};
    }
    Group taken = *first;
    *first = w->groups[--w->group_count];
    return taken;
}

// Runs a warp as far as it may go alone. Gives the number of the barrier that it has reached.
static s64 run_warp(RunningWarp *w, const Instruction *code) {
    while (w->group_count && !*state.fault) {
        Group group = take(w, code);
        const Instruction *instruction = &code[group.at];
        u32 lanes = group.lanes, taken = lanes;
        if (!lanes) break;
        state.instruction = instruction;
        if (instruction->guard >= 0) {
            const u64 *guard = w->warp.registers[instruction->guard];
            EACH_LANE if ((guard[lane] & 1) != instruction->guard_value) taken ^= 1u << lane;
        }
        int kind = instruction->kind;
        if (kind >= COLLECTIVE && taken && taken != lanes) refuse("only some lanes took part");
        if (kind == BRANCH) put(w, instruction->offset, taken);
        if (instruction->run && taken) instruction->run(&w->warp, instruction, taken);
        put(w, group.at + 1, kind == BRANCH || kind == RETURN ? lanes & ~taken : lanes);
        if (kind == BARRIER && taken) return group.at;
    }
    return FINISHED;
}

static void fill(u64 *row, u64 value) {
    for (int lane = 0; lane < LANES; lane++) row[lane] = value;
}

static void run_program(const Kernel *kernel, RunningWarp *warps, u32 program, int backwards) {
    int count = kernel->threads / LANES;
    memset(state.shared, POISON, state.shared_bytes);
    for (RunningWarp *w = warps; w < warps + count; w++) {
        fill(w->warp.registers[PROGRAM_ROW], program);
        put(w, 0, ~0u);
    }
    for (s64 barrier = 0; barrier != FINISHED && !*state.fault;)
        for (int i = 0; i < count; i++) {
            s64 reached = run_warp(&warps[backwards ? count - 1 - i : i], kernel->instructions);
            if (i && reached != barrier) refuse("the warps of a program missed each other");
            barrier = reached;
        }
}

static RunningWarp start_warp(const Kernel *kernel, int number, void **parameters) {
    size_t bytes = kernel->rows * sizeof(u64[LANES]);
    u64(*registers)[LANES] = memset(malloc(bytes), POISON, bytes);
    for (int lane = 0; lane < LANES; lane++) {
        registers[THREAD_ROW][lane] = number * LANES + lane;
        registers[LANE_ROW][lane] = lane;
    }
    for (int i = 0; i < kernel->literal_count; i++)
        fill(registers[kernel->literals[i].row], kernel->literals[i].bits);
    for (int i = 0; i < kernel->parameter_count; i++) {
        u64 value = 0;
        memcpy(&value, parameters[i], kernel->parameter_bytes[i]);
        fill(registers[FIRST_PARAMETER_ROW + i], value);
    }
    return (RunningWarp){.warp = {registers, global, shared}};
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **parameters, void **extra) {
    int backwards = ++executor_launches & 1;
    if (is_idle) return CUDA_SUCCESS;
    const Kernel *kernel = (const Kernel *)f;
    RunningWarp warps[MOST_THREADS / LANES];
    *state.fault = 0;
    state.instruction = NULL;
    state.shared_bytes = c->sharedMemBytes;
    if (!state.context) refuse("the thread has no context");
    if (c->blockDimX != kernel->threads || c->gridDimY * c->gridDimZ != 1)
        refuse("the executor takes one-dimensional grids of the kernel's own block size");
    for (int i = 0; i < kernel->threads / LANES; i++) warps[i] = start_warp(kernel, i, parameters);
    // Neighbouring programs start their warps from opposite ends, so that one launch tries both.
    for (u32 i = 0; i < c->gridDimX && !*state.fault; i++)
        run_program(kernel, warps, backwards ? c->gridDimX - 1 - i : i, (backwards + i) & 1);
    for (int i = 0; i < kernel->threads / LANES; i++) free(warps[i].warp.registers);
    return *state.fault ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

// The rest is what Triton and bnorm ask on their way to a launch.
#define ANSWER(place, value) { *(place) = (value); return CUDA_SUCCESS; }
static char context;

CUresult cuGetErrorString(CUresult error, const char **text) ANSWER(text, state.fault)
CUresult cuCtxGetCurrent(CUcontext *c) ANSWER(c, state.context)
CUresult cuCtxSetCurrent(CUcontext c) ANSWER(&state.context, c)
CUresult cuDevicePrimaryCtxRetain(CUcontext *c, CUdevice device) ANSWER(c, (CUcontext)&context)
CUresult cuCtxPushCurrent(CUcontext c) { state.pushed_over = state.context; ANSWER(&state.context, c) }
CUresult cuCtxPopCurrent(CUcontext *c) { *c = state.context; ANSWER(&state.context, state.pushed_over) }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) ANSWER(status, 0)
CUresult cuDeviceGet(CUdevice *device, int number) ANSWER(device, number)
CUresult cuModuleLoadData(CUmodule *m, const void *binary) ANSWER(m, (CUmodule)state.next_kernel)
CUresult cuModuleGetFunction(CUfunction *f, CUmodule m, const char *name) ANSWER(f, (CUfunction)m)
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute asked, CUdevice device)
    ANSWER(value, asked == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? SHARED_BYTES
                : asked == CU_DEVICE_ATTRIBUTE_WARP_SIZE ? LANES : 0)

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute asked, CUfunction function)
    ANSWER(value, asked == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MOST_THREADS : 0)

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute asked, CUdeviceptr pointer)
    ANSWER((CUdeviceptr *)value, pointer)

// Triton's library links against these, and calls none of them for bnorm's kernels.
#define UNUSED(name) \
    CUresult unused_##name(void) __asm__(#name); \
    CUresult unused_##name(void) { refuse("the executor has no " #name); return CUDA_ERROR_NOT_SUPPORTED; }
UNUSED(cuInit) UNUSED(cuDriverGetVersion)
UNUSED(cuCtxGetDevice) UNUSED(cuCtxGetLimit) UNUSED(cuCtxSetLimit)
UNUSED(cuFuncSetAttribute) UNUSED(cuFuncSetCacheConfig) UNUSED(cuPointerGetAttributes)
