package rdma

import (
	"errors"
	"fmt"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/driver/verbs"
)

// Errors to test for with [errors.Is].
var (
	// ErrUnavailable means that this machine, or this build, does not support RDMA.
	ErrUnavailable = verbs.ErrUnavailable
	// ErrNoNIC means that libibverbs is loaded, but has no NIC that opens. A later call may find one.
	ErrNoNIC = errors.New("rdma: no NIC")
	// ErrClosed is returned by calls on a port, domain or connection that has been closed.
	ErrClosed = errors.New("rdma: closed")
	// ErrFull means that a queue had no room, so nothing was posted. Call [Conn.Wait] to make room, and try again.
	ErrFull = errors.New("rdma: the queue is full")
	// ErrNICFailed means that the NIC failed, or was reset or removed. Its open ports never work again: close them, and call
	// [Open] once the NIC is back.
	ErrNICFailed = errors.New("the NIC failed, or was reset or removed")
	// ErrLockedMemory means that a call would exceed the limit on locked memory (ulimit -l).
	ErrLockedMemory = errors.New("over the locked-memory limit")
)

// A noNICError is ErrNoNIC, with the text of its cause.
type noNICError struct{ error }

func (e noNICError) Unwrap() []error { return []error{e.error, ErrNoNIC} }

// A Status is the NIC's reason for a failed request (enum ibv_wc_status). A failed request ends its connection. Find the status
// in an error with [errors.Is] or [errors.As].
type Status int

// The statuses that occur in practice. The error text of each lists its usual causes.
const (
	LocalLength          = Status(verbs.LocalLength)
	LocalProtection      = Status(verbs.LocalProtection)
	Flushed              = Status(verbs.Flushed)
	RemoteInvalidRequest = Status(verbs.RemoteInvalidRequest)
	RemoteAccess         = Status(verbs.RemoteAccess)
	RemoteOperation      = Status(verbs.RemoteOperation)
	RetryExceeded        = Status(verbs.RetryExceeded)
	ReceiverNotReady     = Status(verbs.RNRRetryExceeded)
)

const notForRC = "a reliable connection should never see this, so suspect the NIC's driver or firmware"

var statuses = [...]struct{ name, causes string }{
	0:  {"success", "nothing failed"},
	1:  {"local length error", "a message was longer than the receiver's buffer, or than the port allows"},
	2:  {"local queue pair error", "the request does not match the queue pair's configuration"},
	3:  {"local end-to-end context error", notForRC},
	4:  {"local protection error", "the request's region was closed, or the NIC cannot reach it: a GPU without GPUDirect RDMA, or an IOMMU or ACS that blocks peer-to-peer DMA"},
	5:  {"flushed", "the connection had already failed, often because of a request from the peer; see the peer's error"},
	6:  {"memory window bind error", notForRC},
	7:  {"bad response", "the peer answered with the wrong kind of packet: another connection uses the same queue pair numbers"},
	8:  {"local access error", "the peer wrote with immediate to memory that it may not access"},
	9:  {"remote invalid request", "the MTUs of the two ends differ, or a message was longer than the peer's buffer"},
	10: {"remote access error", "the key is wrong or stale, the range is outside the peer's region, or that region is not a target"},
	11: {"remote operation error", "the peer's NIC could not reach its memory: often an IOMMU or ACS that blocks peer-to-peer DMA"},
	12: {"the peer did not answer", "it has gone or closed the connection, the cable is cut, the GIDs cannot reach each other, or the network drops these packets (MTU, VLAN, UDP port 4791)"},
	13: {"the receiver was not ready", "the peer had no receive posted: it must call Expect or ReceiveInto before it lets this side send"},
	14: {"local reliable-datagram violation", notForRC},
	15: {"remote invalid reliable-datagram request", notForRC},
	16: {"aborted by the peer", "the peer's NIC aborted the operation"},
	17: {"invalid end-to-end context number", notForRC},
	18: {"invalid end-to-end context state", notForRC},
	19: {"fatal error", "the NIC failed; see the kernel's log"},
	20: {"response timeout", "the peer or the fabric stopped answering"},
	21: {"general error", "the NIC gave no reason; see the kernel's log"},
	22: {"tag matching error", notForRC},
	23: {"tag matching rendezvous incomplete", notForRC},
}

// Error returns the name of the status, and its usual causes.
func (s Status) Error() string {
	if s < 0 || int(s) >= len(statuses) {
		return fmt.Sprintf("unknown completion status %d", int(s))
	}
	return fmt.Sprintf("%s (status %d): %s", statuses[s].name, int(s), statuses[s].causes)
}

func wrap(op string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("rdma: %s: %w", op, err)
}

// wrapPinning is wrap for a call that pins host memory. It explains an error that the locked-memory limit may have caused.
func wrapPinning(op string, err error) error {
	var limit unix.Rlimit
	limited := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && limit.Cur < 1<<62
	if limited && (errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EPERM)) {
		return fmt.Errorf("rdma: %s: %w: together with the memory that is already registered, this is %w of %s; "+
			"raise it (ulimit -l unlimited; systemd: LimitMEMLOCK=infinity; docker: --ulimit memlock=-1)",
			op, err, ErrLockedMemory, size.String(int(limit.Cur)))
	}
	return wrap(op, err)
}
