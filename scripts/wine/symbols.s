# What Rust's objects expect of Microsoft's C runtime, and MinGW's lacks.
.globl __chkstk, _fltused, "??_7type_info@@6B@"
.text
__chkstk: jmp ___chkstk_ms
.data
"??_7type_info@@6B@": .quad 0
_fltused: .long 0
