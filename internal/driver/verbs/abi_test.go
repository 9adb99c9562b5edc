//go:build linux && cgo

package verbs

import (
	"fmt"
	"os"
	"os/exec"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"unsafe"

	"github.com/penstock-go/penstock/internal/test/testenv"
)

// TestABI has the C compiler compare abi.h, and the Go constants and structs, with the vendor header.
func TestABI(t *testing.T) {
	cc := testenv.Tool(t, "cc")
	compile := func(source string) error {
		cmd := exec.Command(cc, "-fsyntax-only", "-I.", "-xc", "-")
		cmd.Stdin = strings.NewReader("#include <infiniband/mlx5dv.h>\n" + strings.NewReplacer("ibv_mlx5dv", "mlx5dv", "IBV_MLX5DV", "MLX5DV").Replace(source))
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%w\n%s", err, out)
		}
		return nil
	}
	if err := compile(""); err != nil {
		testenv.Missing(t, testenv.Tools, "no <infiniband/verbs.h>: install libibverbs-dev")
	}
	header, err := os.ReadFile("abi.h")
	if err != nil {
		t.Fatal(err)
	}

	source := "#include \"shim.h\"\n#define SIZE(s, f) sizeof(((struct s *)0)->f)\n"
	assert := func(format string, args ...any) {
		claim := fmt.Sprintf(format, args...)
		source += fmt.Sprintf("_Static_assert(%s, %q);\n", claim, claim)
	}

	for _, m := range regexp.MustCompile(`\bPV_(\w+) =`).FindAllStringSubmatch(string(header), -1) {
		assert("(int)PV_%s == (int)IBV_%[1]s", m[1])
	}
	// A field's comment gives its path in the vendor's struct, where that differs.
	field := regexp.MustCompile(`^\t(?:int \(\*(\w+)\)\(.*\)|.*[ *](\w+)(?:\[\d+\])?);(?: // (\S+))?$`)
	structs := regexp.MustCompile(`(?s)\nstruct pv_(\w+) \{( // prefix)?\n(.*?)\n\};`).FindAllStringSubmatch(string(header), -1)
	if want := strings.Count(string(header), "\n};") - 1; len(structs) != want {
		t.Fatalf("found %d structs in abi.h, want %d", len(structs), want)
	}
	for _, s := range structs {
		if s[2] == "" {
			assert("sizeof(struct pv_%s) == sizeof(struct ibv_%[1]s)", s[1])
		}
		for line := range strings.SplitSeq(s[3], "\n") {
			m := field.FindStringSubmatch(line)
			if m == nil {
				t.Fatalf("cannot read the field %q of abi.h", line)
			}
			ours, theirs := m[1]+m[2], m[3]
			if ours[0] == '_' {
				continue
			}
			if theirs == "" {
				theirs = ours
			}
			assert("offsetof(struct pv_%s, %s) == offsetof(struct ibv_%[1]s, %[3]s)", s[1], ours, theirs)
			assert("SIZE(pv_%s, %s) == SIZE(ibv_%[1]s, %[3]s)", s[1], ours, theirs)
		}
	}

	for _, s := range []struct {
		value  any
		c      string
		fields string
	}{
		{WC{}, "ibv_wc", "wr_id status opcode vendor_err byte_len imm_data"},
		{SendWR{}, "pv_send", "id addr remote_addr length lkey rkey imm opcode flags"},
		{RecvWR{}, "pv_recv", "id addr length lkey"},
	} {
		for i, name := range strings.Fields(s.fields) {
			f := reflect.TypeOf(s.value).Field(i)
			assert("offsetof(struct %s, %s) == %d && SIZE(%[1]s, %[2]s) == %[4]d", s.c, name, f.Offset, f.Type.Size())
		}
	}
	assert("sizeof(struct ibv_wc) == %d", unsafe.Sizeof(WC{}))

	for name, value := range map[string]any{
		"PORT_DOWN": PortDown, "PORT_INIT": PortInit, "PORT_ARMED": PortArmed, "PORT_ACTIVE": PortActive,
		"GID_TYPE_IB": GIDInfiniBand, "GID_TYPE_ROCE_V1": GIDRoCEv1, "GID_TYPE_ROCE_V2": GIDRoCEv2,
		"ACCESS_LOCAL_WRITE": LocalWrite, "ACCESS_REMOTE_WRITE": RemoteWrite, "ACCESS_RELAXED_ORDERING": RelaxedOrdering,
		"QPS_RESET": StateReset, "QPS_INIT": StateInit, "QPS_RTR": StateRTR, "QPS_RTS": StateRTS, "QPS_ERR": StateError,
		"WR_RDMA_WRITE": OpWrite, "WR_RDMA_WRITE_WITH_IMM": OpWriteImm, "WR_SEND": OpSend, "WR_SEND_WITH_IMM": OpSendImm,
		"SEND_SIGNALED": Signaled, "SEND_INLINE": Inline,
		"WC_SEND": WCSend, "WC_RDMA_WRITE": WCWrite, "WC_RECV": WCRecv, "WC_RECV_RDMA_WITH_IMM": WCRecvWImm,
		"WC_SUCCESS": Success, "WC_LOC_LEN_ERR": LocalLength, "WC_LOC_PROT_ERR": LocalProtection,
		"WC_WR_FLUSH_ERR": Flushed, "WC_REM_INV_REQ_ERR": RemoteInvalidRequest, "WC_REM_ACCESS_ERR": RemoteAccess,
		"WC_REM_OP_ERR": RemoteOperation, "WC_RETRY_EXC_ERR": RetryExceeded, "WC_RNR_RETRY_EXC_ERR": RNRRetryExceeded,
		"EVENT_CQ_ERR": EventCQError, "EVENT_QP_FATAL": EventQPFatal, "EVENT_QP_REQ_ERR": EventQPRequest,
		"EVENT_QP_ACCESS_ERR": EventQPAccess, "EVENT_DEVICE_FATAL": EventDeviceFatal,
	} {
		assert("IBV_%s == %d", name, value)
	}

	if err := compile(source); err != nil {
		t.Fatal(err)
	}
}
