// The AVX2 versions of the loops in rows.go, which checks their bounds. Every count is at least one.

#include "go_asm.h"
#include "textflag.h"

#define WEIGH(address, sum) \
	VBROADCASTI128 address, Y4 \
	VPSHUFB        Y13, Y4, Y4 \
	VPAND          Y14, Y4, Y4 \
	VCVTDQ2PS      Y4, Y4      \
	VFMADD231PS    Y5, Y4, sum

#define STORE(sum) \
	VMULPS  Y15, sum, sum  \
	VMOVUPS sum, (DI)      \
	LEAQ    (DI)(R11*4), DI

// func weighRows(sum *float32, src *byte, stride int, weights *float32, count int, u *unpacking, rounds int)
TEXT ·weighRows(SB), NOSPLIT, $0-56
	MOVQ    sum+0(FP), DI
	MOVQ    src+8(FP), SI
	MOVQ    stride+16(FP), R8
	MOVQ    weights+24(FP), R9
	MOVQ    count+32(FP), DX
	MOVQ    u+40(FP), AX
	MOVQ    rounds+48(FP), CX
	VMOVDQU unpacking_pick(AX), Y13
	VMOVDQU unpacking_mask(AX), Y14
	VMOVUPS unpacking_scale(AX), Y15
	MOVQ    unpacking_bytes(AX), R10
	MOVQ    unpacking_values(AX), R11
	LEAQ    (R10)(R10*2), R12

round:
	VXORPS Y0, Y0, Y0
	VXORPS Y1, Y1, Y1
	VXORPS Y2, Y2, Y2
	VXORPS Y3, Y3, Y3
	MOVQ   SI, AX
	XORQ   BX, BX

row:
	VBROADCASTSS (R9)(BX*4), Y5
	WEIGH((AX), Y0)
	WEIGH((AX)(R10*1), Y1)
	WEIGH((AX)(R10*2), Y2)
	WEIGH((AX)(R12*1), Y3)
	ADDQ         R8, AX
	INCQ         BX
	CMPQ         BX, DX
	JLT          row
	STORE(Y0)
	STORE(Y1)
	STORE(Y2)
	STORE(Y3)
	LEAQ         (SI)(R10*4), SI
	DECQ         CX
	JNZ          round
	VZEROUPPER
	RET

// HALF makes four rows of a square at DI, from four columns at offset in the source's rows 0 to 3 (SI) and 4 to 7 (AX).
#define HALF(offset, to) \
	VMOVUPS     offset(SI), X0                 \
	VMOVUPS     offset(SI)(R8*1), X1           \
	VMOVUPS     offset(SI)(R8*2), X2           \
	VMOVUPS     offset(SI)(R9*1), X3           \
	VINSERTF128 $1, offset(AX), Y0, Y0         \
	VINSERTF128 $1, offset(AX)(R8*1), Y1, Y1   \
	VINSERTF128 $1, offset(AX)(R8*2), Y2, Y2   \
	VINSERTF128 $1, offset(AX)(R9*1), Y3, Y3   \
	VUNPCKLPS   Y1, Y0, Y4                     \
	VUNPCKHPS   Y1, Y0, Y5                     \
	VUNPCKLPS   Y3, Y2, Y6                     \
	VUNPCKHPS   Y3, Y2, Y7                     \
	VUNPCKLPD   Y6, Y4, Y0                     \
	VUNPCKHPD   Y6, Y4, Y1                     \
	VUNPCKLPD   Y7, Y5, Y2                     \
	VUNPCKHPD   Y7, Y5, Y3                     \
	VMOVUPS     Y0, (to)                       \
	VMOVUPS     Y1, (to)(R10*1)                \
	VMOVUPS     Y2, (to)(R10*2)                \
	VMOVUPS     Y3, (to)(R11*1)

// func transposeVector(dst *float32, dstPitch, dstStep int, src *float32, srcPitch, srcStep, n int)
TEXT ·transposeVector(SB), NOSPLIT, $0-56
	MOVQ dst+0(FP), DI
	MOVQ dstPitch+8(FP), R10
	MOVQ dstStep+16(FP), R12
	MOVQ src+24(FP), SI
	MOVQ srcPitch+32(FP), R8
	MOVQ srcStep+40(FP), DX
	MOVQ n+48(FP), CX
	SHLQ $2, R8
	SHLQ $2, R10
	LEAQ (R8)(R8*2), R9
	LEAQ (R10)(R10*2), R11

square:
	LEAQ (SI)(R8*4), AX
	LEAQ (DI)(R10*4), BX
	HALF(0, DI)
	HALF(16, BX)
	LEAQ (SI)(DX*4), SI
	LEAQ (DI)(R12*4), DI
	DECQ CX
	JNZ  square
	VZEROUPPER
	RET

// func filterAcrossVector(dst, src *float32, step int, firsts *int32, weights *float32, count, n int)
TEXT ·filterAcrossVector(SB), NOSPLIT, $0-56
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ step+16(FP), R8
	MOVQ firsts+24(FP), R9
	MOVQ weights+32(FP), R10
	MOVQ count+40(FP), DX
	MOVQ n+48(FP), CX
	SHLQ $5, R8

column:
	MOVL   (R9), AX
	IMULQ  R8, AX
	ADDQ   SI, AX
	VXORPS Y0, Y0, Y0
	XORQ   BX, BX

sample:
	VBROADCASTSS (R10)(BX*4), Y1
	VFMADD231PS  (AX), Y1, Y0
	ADDQ         R8, AX
	INCQ         BX
	CMPQ         BX, DX
	JLT          sample
	VMOVUPS      Y0, (DI)
	LEAQ         (R10)(DX*4), R10
	ADDQ         $4, R9
	ADDQ         $32, DI
	DECQ         CX
	JNZ          column
	VZEROUPPER
	RET

// func mixVector(dst, luma, cb, cr *float32, m *[6]float32, n int)
TEXT ·mixVector(SB), NOSPLIT, $0-48
	MOVQ         dst+0(FP), DI
	MOVQ         luma+8(FP), R8
	MOVQ         cb+16(FP), R9
	MOVQ         cr+24(FP), R10
	MOVQ         m+32(FP), AX
	MOVQ         n+40(FP), CX
	VBROADCASTSS 0(AX), Y8
	VBROADCASTSS 4(AX), Y9
	VBROADCASTSS 8(AX), Y10
	VBROADCASTSS 12(AX), Y11
	VBROADCASTSS 16(AX), Y12
	VBROADCASTSS 20(AX), Y13
	VXORPS       Y6, Y6, Y6
	VBROADCASTSS one<>(SB), Y7
	XORQ         BX, BX

pixels:
	VMOVUPS     (R10)(BX*4), Y0
	VFMADD213PS Y11, Y10, Y0
	VFMADD231PS (R9)(BX*4), Y9, Y0
	VFMADD231PS (R8)(BX*4), Y8, Y0
	VMAXPS      Y6, Y0, Y0
	VMINPS      Y7, Y0, Y0
	VFMADD213PS Y13, Y12, Y0
	VMOVUPS     Y0, (DI)(BX*4)
	ADDQ        $8, BX
	CMPQ        BX, CX
	JLT         pixels
	VZEROUPPER
	RET

DATA  one<>+0(SB)/4, $0x3f800000
GLOBL one<>(SB), RODATA|NOPTR, $4

// func storePackedVector(dst *byte, red, green, blue *float32, n int)
TEXT ·storePackedVector(SB), NOSPLIT, $0-40
	MOVQ           dst+0(FP), DI
	MOVQ           red+8(FP), R8
	MOVQ           green+16(FP), R9
	MOVQ           blue+24(FP), R10
	MOVQ           n+32(FP), CX
	VBROADCASTI128 interleave<>(SB), Y7
	XORQ           BX, BX

pixels:
	VCVTPS2DQ    (R8)(BX*4), Y0
	VCVTPS2DQ    (R9)(BX*4), Y1
	VCVTPS2DQ    (R10)(BX*4), Y2
	VPACKUSDW    Y1, Y0, Y0
	VPACKUSDW    Y2, Y2, Y2
	VPACKUSWB    Y2, Y0, Y0      // each half: four of R, four of G, four of B
	VPSHUFB      Y7, Y0, Y0
	VEXTRACTI128 $1, Y0, X1
	VMOVDQU      X0, (DI)
	VMOVQ        X1, 12(DI)
	VPEXTRD      $2, X1, 20(DI)
	ADDQ         $24, DI
	ADDQ         $8, BX
	CMPQ         BX, CX
	JLT          pixels
	VZEROUPPER
	RET

DATA  interleave<>+0(SB)/8, $0x0602090501080400
DATA  interleave<>+8(SB)/8, $0x000000000b07030a
GLOBL interleave<>(SB), RODATA|NOPTR, $16

// func storeHalvesVector(dst *byte, row *float32, n int)
TEXT ·storeHalvesVector(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ row+8(FP), SI
	MOVQ n+16(FP), CX
	XORQ BX, BX

pixels:
	VMOVUPS   (SI)(BX*4), Y0
	VCVTPS2PH $0, Y0, (DI)(BX*2) // to the nearest
	ADDQ      $8, BX
	CMPQ      BX, CX
	JLT       pixels
	VZEROUPPER
	RET
