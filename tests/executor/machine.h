// What the driver and the translated instructions share. device.py mirrors the public structures.
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef unsigned __int128 u128;
typedef __int128 s128;

enum { LANES = 32, MOST_OPERANDS = 10 };
enum { THREAD_ROW, LANE_ROW, PROGRAM_ROW, FIRST_PARAMETER_ROW };
// What the scheduler does with an instruction. All lanes of a warp must meet at the last two.
enum { PLAIN, BRANCH, RETURN, COLLECTIVE, BARRIER };

typedef struct Warp Warp;
typedef struct Instruction Instruction;

struct Instruction {
    void (*run)(Warp *, const Instruction *, u32 lanes);
    const char *text;
    s64 offset;
    s32 kind, guard, guard_value, rows[MOST_OPERANDS];
};

struct Warp {
    u64 (*registers)[LANES];
    // These give the host's address of an access. They refuse a bad one and give a harmless place.
    void *(*global)(Warp *, u64 address, u32 bytes);
    void *(*shared)(Warp *, u64 address, u32 bytes);
};

#define EACH_LANE for (int lane = 0; lane < LANES; lane++) if (lanes >> lane & 1)
#define OF_LANE(operand, l) warp->registers[instruction->rows[operand]][l]
#define OPERAND(operand) OF_LANE(operand, lane)
#define REINTERPRET(from, to, value) (((union { from a; to b; }){.a = (value)}).b)

static inline double from_f64(u64 bits) { return REINTERPRET(u64, double, bits); }
static inline float from_f32(u32 bits) { return REINTERPRET(u32, float, bits); }
static inline float from_f16(u16 bits) { return REINTERPRET(u16, _Float16, bits); }
static inline float from_bf16(u16 bits) { return from_f32((u32)bits << 16); }
static inline u64 to_f64(double value) { return REINTERPRET(double, u64, value); }
static inline u64 to_f32(float value) { return REINTERPRET(float, u32, value); }
static inline u64 to_f16(double value) { return REINTERPRET(_Float16, u16, value); }

static inline u64 to_bf16(float value) {
    u32 bits = to_f32(value);
    return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static inline float flushed_f32(float v) { return fabsf(v) < 0x1p-126f ? copysignf(0, v) : v; }
static inline double flushed_f64(double v) { return fabs(v) < 0x1p-1022 ? copysign(0, v) : v; }
// The approximate float64 instructions that flush read and write only the upper 32 bits.
static inline double upper_half(double v) { return from_f64(to_f64(v) >> 32 << 32); }

// A product with the rounded reciprocal, after scaling to keep that in range.
static inline float divide_roughly(float a, float b) {
    float scale = fabsf(b) > 0x1p126f ? 0.25f : fabsf(b) < 0x1p-126f ? 0x1p24f : 1;
    return a * scale * (1 / (b * scale));
}

// Rounds toward the sign of `direction`. The product is exact in float64, and so is `lost`.
static inline float fma_toward(float a, float b, float c, float direction) {
    double product = (double)a * b, sum = product + c, kept = sum - product;
    double lost = (product - (sum - kept)) + (c - kept);
    float nearest = fmaf(a, b, c);
    double beyond = (sum - nearest) + lost;
    return beyond * direction > 0 ? nextafterf(nearest, direction * INFINITY) : nearest;
}

// Each nibble of `selectors` picks a byte of the pair, or with its top bit that byte's sign.
static inline u32 permuted(u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        s8 byte = ((u64)high << 32 | low) >> 8 * (selectors & 7);
        result |= (u32)(u8)(selectors & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return result;
}
