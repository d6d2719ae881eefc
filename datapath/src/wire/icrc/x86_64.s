// CRC-32 by carry-less multiplication (Gopal et al., Intel, 2009), as macros for the routines that
// sum a frame and for the one that copies user memory as well.
//
// A lane is 16 bytes of the message. Folding moves a lane further along, where it is added to a
// later one, until the last is reduced to the CRC register.
//
//   xmm0  the sum so far                  rdi  the end of the target, when copying
//   rax   minus the bytes that are left   r8d  the `Level`
//   rsi   the end of the source           r9   the `Constants`
//
// `v` is x, y or z, for vectors of one, two or four lanes. `from` is one of these:
//
//   FRAME  plain memory
//   FRESH  memory that has just been written. A load that spans two stores would wait for both to reach
//          the cache, so lanes are loaded by words
//   USER   aligned user memory, to be copied. Each lane is read once, so what is summed is what is stored

.ifndef xroce_folding
.set xroce_folding, 1

// Offsets in `Constants`. Each 64 bytes after BY_LANE, the distance doubles.
.set TO_THE_END, 0
.set BARRETT, 32
.set POLYNOMIAL, 48
.set BY_LANE, 64

.set WIDE_LEVEL, 3
.set FRAME, 0
.set FRESH, 1
.set USER, 2

// Moves vector `sum` on by the distance `by`, and adds `next`.
.macro fold v, sum, by, next
    vpclmulqdq \v\()mm5, \v\()mm\sum, \by, 0x00
    vpclmulqdq \v\()mm\sum, \v\()mm\sum, \by, 0x11
  .ifc \v, z
    vpternlogq zmm\sum, zmm5, \next, 0x96
  .else
    vpxor \v\()mm5, \v\()mm5, \next
    vpxor \v\()mm\sum, \v\()mm\sum, \v\()mm5
  .endif
.endm

.macro load from, v, into, address
  .if \from == USER
    vmovdqa xmm\into, [\address]
    .ifnc \v, x
      vinserti128 ymm\into, ymm\into, [\address + 16], 1
    .endif
    .ifc \v, z
      vinserti32x4 zmm\into, zmm\into, [\address + 32], 2
      vinserti32x4 zmm\into, zmm\into, [\address + 48], 3
    .endif
  .elseif \from == FRESH
    vmovd xmm\into, dword ptr [\address]
    .irp place, 1, 2, 3
      vpinsrd xmm\into, xmm\into, dword ptr [\address + 4 * \place], \place
    .endr
  .else
    vmovups \v\()mm\into, [\address]
  .endif
.endm

.macro take from, v, into, at
    load \from, \v, \into, rsi+rax+\at
  .if \from == USER
    vmovups [rdi + rax + \at], \v\()mm\into
  .endif
.endm

.macro take_and_fold from, v, sum, by, at
  .if \from == FRAME
    fold \v, \sum, \by, [rsi+rax+\at]
  .else
    take \from, \v, 4, \at
    fold \v, \sum, \by, \v\()mm4
  .endif
.endm

// Takes in blocks of four vectors, each with a sum of its own to hide the multiplier's latency.
// The sum so far is the first block's first lane. Sets the zero flag if nothing is left.
.macro blocks from, v, bytes, by_vector
  .ifnc \v, x
    take \from, x, 1, 0
    vinserti128 ymm0, ymm0, xmm1, 1
  .endif
  .ifc \v, z
    take \from, y, 1, 16
    vinserti64x4 zmm0, zmm0, ymm1, 1
  .endif
  .irp sum, 1, 2, 3
    take \from, \v, \sum, (\sum*\bytes-16)
  .endr
    vmovaps \v\()mm7, [r9 + \by_vector + 128]
    // In the loop, rax counts from the end of the block.
    add rax, 8 * \bytes - 16
    jg 3f
2:
  .irp sum, 0, 1, 2, 3
    take_and_fold \from, \v, \sum, \v\()mm7, (\sum*\bytes-4*\bytes)
  .endr
    add rax, 4 * \bytes
    jle 2b
3:  fold \v, 0, [r9+\by_vector], \v\()mm1
    fold \v, 2, [r9+\by_vector], \v\()mm3
    fold \v, 0, [r9+\by_vector+64], \v\()mm2
  .ifc \v, z
    vextracti64x4 ymm1, zmm0, 1
    fold y, 0, [r9+BY_LANE+64], ymm1
  .endif
  .ifnc \v, x
    vextracti128 xmm1, ymm0, 1
    vzeroupper
    fold x, 0, [r9+BY_LANE], xmm1
  .endif
    sub rax, 4 * \bytes
.endm

// Finds the CRC register: half a fold, then Barrett's reduction.
.macro reduce register
    vpclmulqdq xmm1, xmm0, [r9 + BARRETT], 0x00
    vpsrldq xmm0, xmm0, 8
    vpxor xmm0, xmm0, xmm1
    vpclmulqdq xmm1, xmm0, [r9 + BARRETT], 0x10
    vpclmulqdq xmm1, xmm1, [r9 + POLYNOMIAL], 0x00
    vpxor xmm0, xmm0, xmm1
    vpextrd \register, xmm0, 2
.endm

// Takes in the lanes that are left, and returns. The zero flag must say whether there are none.
.macro finish from, register
    jz 5f
8:  cmp rax, 16 - 128
    jle 6f
4:  take_and_fold \from, x, 0, [r9+BY_LANE], 0
    add rax, 16
    jnz 4b
5:  reduce \register
    ret
    // In blocks, FRESH counts as FRAME: loading by words would cost more than the wait.
6:  cmp r8d, WIDE_LEVEL
    jae 7f
    blocks (\from&USER), x, 16, BY_LANE
    jz 5b
    jmp 4b
7:  je 9f
    cmp rax, 16 - 512
    jg 9f
    blocks (\from&USER), z, 64, (BY_LANE+128)
    jz 5b
    jmp 8b
9:  blocks (\from&USER), y, 32, (BY_LANE+64)
    jz 5b
    jmp 4b
.endm

.endif
