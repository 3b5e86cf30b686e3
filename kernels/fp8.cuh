// The two FP8 formats as types in memory, for sm_89 and later. They follow the prelude, in the
// kernels that use them. Defined by src/tensor/fp8.rs.

INLINE float from_half(u32 bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)bits));
    return x;
}

// The hardware converts two values at a time, the first in the low byte.
#define FP8_FORMAT(NAME)                                                                     \
    struct NAME {                                                                            \
        unsigned char bits;                                                                  \
    };                                                                                       \
    template <> struct Format<NAME> {                                                        \
        typedef float Wide;                                                                  \
        static INLINE float get(const u32* words, int i) {                                   \
            const unsigned short pair = words[i / 4] >> i / 2 % 2 * 16;                      \
            u32 halves;                                                                      \
            asm("cvt.rn.f16x2." #NAME "x2 %0, %1;" : "=r"(halves) : "h"(pair));              \
            return from_half(halves >> i % 2 * 16);                                          \
        }                                                                                    \
        static INLINE u32 pair(float low, float high) {                                      \
            unsigned short pair;                                                             \
            asm("cvt.rn.satfinite." #NAME "x2.f32 %0, %1, %2;"                               \
                : "=h"(pair) : "f"(high), "f"(low));                                         \
            return pair;                                                                     \
        }                                                                                    \
        template <int N> static INLINE u32 word(const float* x, int w) {                     \
            const u32 low = pair(x[4 * w], x[N > 1 ? 4 * w + 1 : 0]);                        \
            if constexpr (N < 4) return low;                                                 \
            else return low | pair(x[4 * w + 2], x[4 * w + 3]) << 16;                        \
        }                                                                                    \
    };

FP8_FORMAT(e4m3)
FP8_FORMAT(e5m2)
