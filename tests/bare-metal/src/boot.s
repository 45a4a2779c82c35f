# From the PVH entry, in 32-bit mode, to main(command_line) in long mode. Interrupts stay off.

.section .note.Xen, "a", @note
.balign 4
.long 4, 4, 18                      # XEN_ELFNOTE_PHYS32_ENTRY
.asciz "Xen"
.long start

.text
.code32
.global start, stack_bottom, stack_top
start:
    cld
    mov $stack_bottom, %edi         # Paint the stack, to see later how much of it was used.
    mov $(stack_top - stack_bottom), %ecx
    mov $0xa5, %al
    rep stosb

    movl $(gigabytes + 3), page_root
    xor %ecx, %ecx
1:  mov %ecx, %eax                  # Map the first 512 GiB to themselves, in pages of 1 GiB.
    shl $30, %eax
    or $0x83, %eax
    mov %eax, gigabytes(, %ecx, 8)
    mov %ecx, %eax
    shr $2, %eax
    mov %eax, gigabytes + 4(, %ecx, 8)
    inc %ecx
    cmp $512, %ecx
    jne 1b

    mov $page_root, %eax
    mov %eax, %cr3
    mov $0x20, %eax                 # PAE
    mov %eax, %cr4
    mov $0xc0000080, %ecx           # EFER: long mode
    rdmsr
    or $0x100, %eax
    wrmsr
    mov $0x80000011, %eax           # Paging and protection, with caches on
    mov %eax, %cr0
    lgdt gdt
    ljmp $8, $2f

.code64
2:  mov $stack_top, %esp
    mov %ebx, %ebx
    mov 24(%rbx), %rdi              # hvm_start_info.cmdline_paddr
    call main

.section .rodata
.balign 8
gdt:                                # The unused first entry holds the table's own limit and base.
    .word 15
    .long gdt
    .word 0
    .quad 0x00209b0000000000        # 64-bit code

.bss
.balign 4096
page_root: .skip 4096
gigabytes: .skip 4096
stack_bottom: .skip 128 * 1024
stack_top:

.text
