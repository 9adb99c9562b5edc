package rdma_test

import (
	"bytes"
	"errors"
	"os"
	"runtime"
	"syscall"
	"testing"
	"weak"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/rdma"
)

func alloc(t *testing.T, memory gpu.Memory, size int) *gpu.Buffer {
	buffer := testenv.Must(memory.Alloc(size))
	t.Cleanup(func() { testenv.NoError(t, buffer.Free()) })
	return buffer
}

func TestRegisterTheCallersMemory(t *testing.T) {
	everywhere(t, func(t *testing.T, port *rdma.Port) {
		from, to := pair(t, port, rdma.ConnConfig{}, 100)
		span := alloc(t, gpu.Host, 10_000).Span().Slice(4090, 4190)
		region := testenv.Must(to.domain.Register(span.Addr(), span.Len(), rdma.Target))
		defer region.Close()
		testenv.NoError(t, from.Write(1, rdma.Write{From: from.region, Len: 100, To: region.Remote()}))
		from.want(t, rdma.Written, 1, 0)
		if !bytes.Equal(span.Bytes(), from.region.Bytes()) || region.Bytes() != nil || region.Len() != 100 {
			t.Error("the write did not land in the caller's memory")
		}

		_, err := to.domain.Register(4096, 4096, rdma.Target)
		wantError(t, err, syscall.EFAULT, "4 KiB", "not all mapped")
		_, err = to.domain.Register(span.Addr(), 0, rdma.Target)
		wantError(t, err, nil, "size 0")
	})
}

func TestSoftRoCERefusesGPUMemory(t *testing.T) {
	port := open(t, "")
	if !testenv.Must(port.Info()).Emulated {
		t.Skip("this port is a real NIC")
	}
	buffer := alloc(t, cudatest.Install(t).Device(t).Memory(), 1<<20)
	domain, addr := testenv.Must(port.NewDomain()), buffer.Span().Addr()
	_, err := registerDMABuf(domain, buffer.Span(), rdma.Target)
	wantError(t, err, errors.ErrUnsupported, "1 MiB", "dma-buf", "Linux 5.12")
	_, err = domain.RegisterPeer(addr, 1<<20, rdma.Target)
	wantError(t, err, syscall.EFAULT, "nvidia-peermem")
}

func registerDMABuf(domain *rdma.Domain, span gpu.Span, use rdma.Use) (*rdma.Region, error) {
	file, offset, err := span.Buffer().ExportDMABuf()
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return domain.RegisterDMABuf(file, offset+span.Offset(), span.Addr(), span.Len(), use)
}

var gpuRegistrations = map[string]func(*rdma.Domain, gpu.Span, rdma.Use) (*rdma.Region, error){
	"dmabuf": registerDMABuf,
	"peermem": func(d *rdma.Domain, s gpu.Span, use rdma.Use) (*rdma.Region, error) {
		return d.RegisterPeer(s.Addr(), s.Len(), use)
	},
}

func TestDeviceMemory(t *testing.T) {
	cudatest.Install(t)
	testDeviceMemory(t)
}

// TestGPUMemory has real CUDA memory and a real dma-buf, but a mock NIC.
func TestGPUMemory(t *testing.T) { testDeviceMemory(t) }

func testDeviceMemory(t *testing.T) {
	const size = 70_001
	device := verbstest.Install(t).AttachGPU(t, verbstest.GPUOptions{CUDACopies: true})
	source := alloc(t, device.Memory(), 1<<20).Span().Slice(5000, 5000+size)
	target := alloc(t, device.Memory(), 1<<20).Span().Slice(8200, 8200+size)
	from, to := pair(t, open(t, ""), rdma.ConnConfig{}, size)
	want := from.region.Bytes()
	cudatest.Write(t, source, want)

	for name, register := range gpuRegistrations {
		cudatest.Write(t, target, make([]byte, size))
		a, err := register(from.domain, source, rdma.Source)
		testenv.NoError(t, err)
		b, err := register(to.domain, target, rdma.Target)
		testenv.NoError(t, err)
		testenv.NoError(t, from.Write(1, rdma.Write{From: a, Len: size, To: b.Remote()}))
		from.want(t, rdma.Written, 1, 0)
		if !bytes.Equal(cudatest.Read(t, target), want) {
			t.Errorf("%s: the target holds the wrong bytes", name)
		}
		testenv.NoError(t, errors.Join(a.Close(), b.Close()))
	}

	_, err := to.domain.RegisterDMABuf(os.Stdin, 0, target.Addr(), size, rdma.Target)
	wantError(t, err, nil, "same distance into a page")
}

func TestARegionKeepsAGoSliceAlive(t *testing.T) {
	verbstest.Install(t)
	domain, data := testenv.Must(open(t, "").NewDomain()), make([]byte, 1<<16)
	slice := weak.Make(&data[0])
	region := testenv.Must(domain.Register(gpu.WrapBytes(data).Span().Addr(), len(data), rdma.Target))
	runtime.KeepAlive(data)
	runtime.GC()
	if slice.Value() == nil {
		t.Error("the slice was collected while the NIC could write to it")
	}
	testenv.NoError(t, region.Close())
	runtime.GC()
	if slice.Value() != nil {
		t.Error("a closed region still holds the slice")
	}
	runtime.KeepAlive(region)
}
