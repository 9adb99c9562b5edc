//go:build unix

package video

import (
	"fmt"
	"math/rand/v2"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
)

// beforeGuard returns n bytes that are followed by a page which cannot be touched.
func beforeGuard(t *testing.T, n int) []byte {
	page := os.Getpagesize()
	end := size.RoundUp(n, page)
	all := testenv.Must(unix.Mmap(-1, 0, end+page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON))
	t.Cleanup(func() { testenv.NoError(t, unix.Munmap(all)) })
	testenv.NoError(t, unix.Mprotect(all[end:], unix.PROT_NONE))
	return all[end-n : end : end]
}

// Go checks no bounds in assembly, so each frame ends at a guard page.
func TestVectorCodeAgreesWithPortableCodeAndStaysInItsFrames(t *testing.T) {
	if !vector {
		t.Skip("this CPU has no vector code")
	}
	// The two differ only in the order of their roundings, which can move a byte or a float16 to its neighbour.
	step := map[pipeline.Type]float64{pipeline.Uint8: 1.001 / 255, pipeline.Float16: 1.0 / 2048, pipeline.Float32: 2e-6}
	random := rand.New(rand.NewPCG(7, 8))
	for _, name := range everyLayout {
		for i := range 12 {
			l := testenv.Must(ParseLayout(fmt.Sprintf("%dx%d:%s", 1+random.IntN(150), 1+random.IntN(30), name)))
			element, w, h := []pipeline.Type{pipeline.Uint8, pipeline.Float16, pipeline.Float32}[i%3], l.Width, l.Height
			if i >= 3 {
				w, h = 1+random.IntN(90), 1+random.IntN(20)
			}
			p := newPlan(l, w, h, target(i%3))
			src, dst := beforeGuard(t, p.size), beforeGuard(t, 3*w*h*element.Size())
			copy(src, randomPicture(l, random).bytes())
			run := func() []float64 {
				clear(dst)
				testenv.NoError(t, p.hostStep()(gpu.WrapBytes(dst).Span(), gpu.WrapBytes(src).Span()))
				return planes(element, dst)
			}
			var want []float64
			portably(func() { want = run() })
			if worst, mean := difference(run(), want); !(worst <= step[element]) || w*h > 200 && mean > max(step[element]/20, 2e-7) {
				t.Errorf("%s to %d×%d %s: off by up to %.3g, and by %.3g on average", l, w, h, element, worst, mean)
			}
		}
	}
}
