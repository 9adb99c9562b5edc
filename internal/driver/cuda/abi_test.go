package cuda

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
)

func findHeader(t *testing.T) string {
	root := filepath.Dir(filepath.Dir(testenv.Tool(t, "nvcc")))
	headers, _ := filepath.Glob(filepath.Join(root, "targets", "*", "include", "cuda.h"))
	if len(headers) == 0 {
		testenv.Missing(t, testenv.Tools, "no cuda.h beside nvcc")
	}
	return headers[0]
}

// TestStickyErrors takes the list from what cuda.h says of each error.
func TestStickyErrors(t *testing.T) {
	text, err := os.ReadFile(findHeader(t))
	if err != nil {
		t.Fatal(err)
	}
	// Nothing recovers from these either, though their descriptions do not say so.
	final := regexp.MustCompile(`relaunched|cannot be used anymore|_UNCORRECTABLE |_DEINITIALIZED |_IS_DESTROYED `)
	oneLine := regexp.MustCompile(`[\s*]+`)
	results := regexp.MustCompile(`/\*\*(?:[^*]|\*[^/])*\*/\s*(CUDA_ERROR_\w+) *= (\d+)`).FindAllStringSubmatch(string(text), -1)
	if len(results) < 90 {
		t.Fatalf("only %d errors were found in cuda.h", len(results))
	}
	for _, m := range results {
		code, _ := strconv.Atoi(m[2])
		want := final.MatchString(oneLine.ReplaceAllString(m[0], " "))
		if got := errors.Is(&Error{Code: code}, ErrSticky); got != want {
			t.Errorf("%s (%d) is taken to be sticky: %v", m[1], code, got)
		}
	}
}

// TestABI has the C compiler compare abi.h, the Go constants and the symbols' names with cuda.h.
func TestABI(t *testing.T) {
	header := findHeader(t)
	source := "#include <cuda.h>\n#include \"abi.h\"\n"
	same := func(ours, theirs any) {
		source += fmt.Sprintf("_Static_assert((long)(%v) == (long)(%v), \"%[2]v\");\n", ours, theirs)
	}
	read := func(name string) string { return string(testenv.Must(os.ReadFile(name))) }

	constants := map[string]string{
		"NOT_READY": "CUDA_ERROR_NOT_READY", "NOT_SUPPORTED": "CUDA_ERROR_NOT_SUPPORTED",
		"ALLOCATION_PINNED": "CU_MEM_ALLOCATION_TYPE_PINNED", "HANDLE_FD": "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR",
		"LOCATION_DEVICE": "CU_MEM_LOCATION_TYPE_DEVICE", "ACCESS_READ_WRITE": "CU_MEM_ACCESS_FLAGS_PROT_READWRITE", "ACCESS_READ": "CU_MEM_ACCESS_FLAGS_PROT_READ",
		"RANGE_DMA_BUF": "CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD", "STREAM_NON_BLOCKING": "CU_STREAM_NON_BLOCKING",
		"EVENT_NO_TIMING": "CU_EVENT_DISABLE_TIMING", "PIN_PORTABLE": "CU_MEMHOSTREGISTER_PORTABLE", "PIN_MAPPED": "CU_MEMHOSTREGISTER_DEVICEMAP",
		"HOST_PORTABLE": "CU_MEMHOSTALLOC_PORTABLE", "HOST_MAPPED": "CU_MEMHOSTALLOC_DEVICEMAP",
		"FLUSH_CURRENT_CONTEXT": "CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX", "FLUSH_TO_OWNER": "CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER",
		"POINTER_DEVICE": "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL",
		"JIT_ERROR_LOG":  "CU_JIT_ERROR_LOG_BUFFER", "JIT_ERROR_LOG_SIZE": "CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES",
		"LAUNCH_PARAMS": "CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT", "LAUNCH_PARAMS_SIZE": "CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT",
	}
	for _, m := range regexp.MustCompile(`PS_(\w+) =`).FindAllStringSubmatch(read("abi.h"), -1) {
		if constants[m[1]] == "" {
			t.Errorf("PS_%s has no counterpart in this test", m[1])
		}
		same("PS_"+m[1], constants[m[1]])
	}
	for ours, theirs := range map[Attribute]string{
		Multiprocessors: "MULTIPROCESSOR_COUNT", Integrated: "INTEGRATED", ComputeMajor: "COMPUTE_CAPABILITY_MAJOR",
		ComputeMinor: "COMPUTE_CAPABILITY_MINOR", GPUDirectVMM: "GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED",
		GPUDirect: "GPU_DIRECT_RDMA_SUPPORTED", FlushOptions: "GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS",
		WriteOrdering: "GPU_DIRECT_RDMA_WRITES_ORDERING", DMABuf: "DMA_BUF_SUPPORTED",
	} {
		same(ours, "CU_DEVICE_ATTRIBUTE_"+theirs)
	}
	same(FlushFromHost, "CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST")
	same(OrderedForOwner, "CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER")
	same(OutOfMemory, "CUDA_ERROR_OUT_OF_MEMORY")

	for _, s := range [][]string{
		{"ps_location", "CUmemLocation", "type", "type", "id", "id"},
		{"ps_access", "CUmemAccessDesc", "location", "location", "flags", "flags"},
		{"ps_allocation", "CUmemAllocationProp", "type", "type", "handle_types", "requestedHandleTypes", "location", "location",
			"flags.gpudirect", "allocFlags.gpuDirectRDMACapable", "flags.usage", "allocFlags.usage"},
	} {
		same("sizeof("+s[0]+")", "sizeof("+s[1]+")")
		for i := 2; i < len(s); i += 2 {
			same("offsetof("+s[0]+", "+s[i]+")", "offsetof("+s[1]+", "+s[i+1]+")")
		}
	}
	functions := regexp.MustCompile(`lib\.(?:Required|Optional)\("(\w+)"\)`).FindAllStringSubmatch(read("context_linux.go")+read("driver_linux.go"), -1)
	if len(functions) < 40 {
		t.Fatalf("only %d functions were found in the Go files", len(functions))
	}
	for _, m := range functions {
		source += fmt.Sprintf("void *has_%s = (void *)%[1]s;\n", m[1])
	}

	cc := exec.Command(testenv.Tool(t, "cc"), "-fsyntax-only", "-I.", "-I"+filepath.Dir(header), "-xc", "-")
	cc.Stdin = strings.NewReader(source)
	if out, err := cc.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}
