package gpu_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestArgumentsMustSuitTheirParameters(t *testing.T) {
	cudatest.Register("k", func(*cudatest.Call) {})
	i32, i64, f32, f64 := gpu.Int32(1), gpu.Int64(1), gpu.Float32(1), gpu.Float64(1)
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		s := cudatest.Stream(t, d)
		for _, c := range []struct {
			params string
			args   []gpu.Arg
			want   string
		}{
			{".param .u32 a, // (one, two)\n.param .u64 .ptr .global .align 4 b, .param .f32 c", []gpu.Arg{i32, i64, f32}, "<nil>"},
			{".param .b32 a, .param .b64 b", []gpu.Arg{f32, f64}, "<nil>"},
			{".param .u8 a, .param .u32 b", []gpu.Arg{i32, i32}, "<nil>"},
			{".param .align 8 .b8 a[16], .param .u64 b", []gpu.Arg{i64, i32, i64}, "<nil>"},
			{".param .f32 a", []gpu.Arg{i32}, "parameter 1 is of the PTX type .f32, so give gpu.Float32"},
			{".param .f32 a", []gpu.Arg{f64}, "give gpu.Float32"},
			{".param .u32 a, .param .u64 b", []gpu.Arg{i32, i32, i32}, "parameter 2 is of the PTX type .u64, so give gpu.Pointer or gpu.Int64"},
			{".param .u32 a, .param .u64 b", []gpu.Arg{i32}, "it has 2 parameters, but was given 1"},
			{"", []gpu.Arg{i32}, "it has 0 parameters, but was given 1"},
			{".param .u8 a, .param .u8 b", []gpu.Arg{i32, i32}, "parameter 2 is at byte 1"},
			{".param .align 8 .b8 a[16]", []gpu.Arg{i64}, "struct of 16 bytes"},
		} {
			module, err := d.LoadPTX(".version 6.3\n.target sm_60\n.address_size 64\n.visible .entry k(" + c.params + ") { ret; }")
			testenv.NoError(t, err)
			k, err := module.Kernel("k")
			testenv.NoError(t, err)
			if got := fmt.Sprint(s.Launch(k, gpu.Grid{}, c.args...)); !strings.Contains(got, c.want) {
				t.Errorf("%s: got %s, want %s", c.params, got, c.want)
			}
			testenv.NoError(t, s.Sync(t.Context()))
			testenv.NoError(t, module.Close())
		}
	})
}
