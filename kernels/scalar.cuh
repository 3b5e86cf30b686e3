// The elementwise operations that C++ does not spell as src/graph/scalar.rs defines them.

// Integers wrap, and division by zero gives zero.
INLINE i64 add(i64 a, i64 b) { return u64(a) + u64(b); }
INLINE i64 subtract(i64 a, i64 b) { return u64(a) - u64(b); }
INLINE i64 multiply(i64 a, i64 b) { return u64(a) * u64(b); }
INLINE i64 magnitude(i64 x) { return x < 0 ? subtract(0, x) : x; }
INLINE bool divides(i64 a, i64 b) { return b != 0 && !(b == -1 && u64(a) == 1ull << 63); }
INLINE i64 divide(i64 a, i64 b) { return divides(a, b) ? a / b : 0; }
INLINE i64 modulo(i64 a, i64 b) { return divides(a, b) ? a % b : 0; }
INLINE i64 larger(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 smaller(i64 a, i64 b) { return a < b ? a : b; }

INLINE i64 power(i64 base, i64 exponent) {
    if (exponent < 0 && magnitude(base) != 1) return 0;
    i64 result = 1;
    for (u32 bits = magnitude(exponent); bits; bits /= 2, base = multiply(base, base)) {
        if (bits % 2) result = multiply(result, base);
    }
    return result;
}

// An int that compares with any 32-bit position as `x` does, in half the instructions.
INLINE int clamped(i64 x) { return larger(smaller(x, 0x7fffffff), -0x7fffffff); }

// Saturates, as the instruction does; but that turns NaN into the least integer.
INLINE i64 truncated(float x) { return x != x ? 0 : __float2ll_rz(x); }

INLINE float rounded_to_bf16(float x) { return __uint_as_float(round_pair(0, x)); }

INLINE float rounded_to_bf16(float x, float draw) {
    return x != x ? x : __uint_as_float((__float_as_uint(x) + u32(draw * 65536)) & 0xffff0000);
}

INLINE float binade(float x) { return __uint_as_float(__float_as_uint(x) & 0x7f800000); }

INLINE float add(float a, float b) { return a + b; }

// NaN wins.
INLINE float larger(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a > b || a != a ? a : b;
#endif
}

INLINE float smaller(float a, float b) { return a < b || a != a ? a : b; }

INLINE float uniform(i64 key, i64 counter) {
    const auto mix = [](u32 x) {
        x = (x ^ x >> 16) * 0x85ebca6bu;
        x = (x ^ x >> 13) * 0xc2b2ae35u;
        return x ^ x >> 16;
    };
    const u64 keyed = key ^ counter;
    return (mix(mix(u32(keyed)) + u32(keyed >> 32) * 0x9e3779b9u) >> 8) * (1.0f / (1 << 24));
}

// The hardware's approximations, good to 11 bits or more: enough for a result in bf16.
INLINE float quick_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float quick_sqrt(float x) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float quick_exp(float x) { return quick_exp2(x * 1.44269504f); }

INLINE float quick_tanh(float x) {
#if __CUDA_ARCH__ >= 750
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return tanhf(x);
#endif
}

// A fit of atanh(erf x), within 4e-5 of erf. Beyond 4 the result is 1 anyway.
INLINE float quick_erf(float x) {
    const float square = fminf(x * x, 16);
    return quick_tanh(x * (1.128143f + square * (0.1040812f + square * -0.001786475f)));
}
