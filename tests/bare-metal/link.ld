ENTRY(start)

SECTIONS {
    . = 1M;
    .note.Xen : { KEEP(*(.note.Xen)) }
    .text : ALIGN(4K) { *(.text .text.*) }
    .rodata : ALIGN(4K) { *(.rodata .rodata.*) }
    .data : ALIGN(4K) { *(.data .data.* .got .got.*) }
    .bss : ALIGN(4K) { *(.bss .bss.*) }
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .note.gnu.*) }
}
