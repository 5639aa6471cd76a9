// Takes the place of the compiler's header, so that code for AVX-512 and AVX-VNNI runs on a processor with only AVX2.
//
// Compile with -march=haswell, and with macros such as -D__AVX512F__ for the extensions to pretend. The intrinsics up
// to AVX2 are then the real ones, and the later ones come from SIMDe, which writes them in portable C.

#pragma once
#pragma GCC system_header

// The compiler's header and SIMDe must both see the processor as it is.
#pragma push_macro("__AVX512F__")
#pragma push_macro("__AVX512VNNI__")
#pragma push_macro("__AVX512BF16__")
#pragma push_macro("__AVXVNNI__")
#undef __AVX512F__
#undef __AVX512VNNI__
#undef __AVX512BF16__
#undef __AVXVNNI__

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE  // Inlined into unrolled loops, the intrinsics are very slow to compile.
#include <simde/x86/avx512.h>

#pragma pop_macro("__AVX512F__")
#pragma pop_macro("__AVX512VNNI__")
#pragma pop_macro("__AVX512BF16__")
#pragma pop_macro("__AVXVNNI__")

// SIMDe 0.7.4 gives this alias the wrong number of arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// SIMDe 0.7.4 lacks the following.

// AVX-VNNI has the same operation as AVX-512 VNNI, in another encoding.
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32

// Intel defines it as dst[32j+31 : 32j] := ZeroExtend32(a[16j+15 : 16j]), for j from 0 to 15.
inline __m512i portable_cvtepu16_epi32(__m256i a) {
  uint16_t narrow[16];
  uint32_t wide[16];
  __builtin_memcpy(narrow, &a, sizeof narrow);
  for (int j = 0; j < 16; j++) wide[j] = narrow[j];
  return __builtin_bit_cast(__m512i, wide);
}
#undef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32 portable_cvtepu16_epi32

// Intel rounds each float to the nearest even bfloat16. A subnormal number becomes zero, and a NaN becomes quiet.
inline __m256i portable_cvtneps_pbh(__m512 a) {
  uint32_t wide[16];
  uint16_t narrow[16];
  __builtin_memcpy(wide, &a, sizeof wide);
  for (int j = 0; j < 16; j++) {
    const uint32_t word = wide[j], magnitude = word & 0x7fffffff;
    if (magnitude < 0x00800000)
      narrow[j] = word >> 16 & 0x8000;
    else if (magnitude > 0x7f800000)
      narrow[j] = word >> 16 | 0x40;
    else
      narrow[j] = (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  return __builtin_bit_cast(__m256i, narrow);
}
#undef _mm512_cvtneps_pbh
#define _mm512_cvtneps_pbh portable_cvtneps_pbh
