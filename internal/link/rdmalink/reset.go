package rdmalink

import (
	"errors"
	"maps"
	"slices"
)

// A port whose NIC was reset or removed never works again. The producer forgets it, so that the next join opens it afresh, and
// closes it once its senders have closed. A consumer needs none of this, as it opens a port for each connection.

// onNICFailure does not wait for the next join, because some drivers cannot finish a removal while the port is open.
func (l *listener) onNICFailure() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.retireFailed()
}

// retireFailed needs l.mu. No caller could act on an error from closing a port, so Close returns those.
func (l *listener) retireFailed() {
	maps.DeleteFunc(l.nics, func(_ string, n *nic) bool {
		failed := n.port.Err() != nil
		if failed {
			l.retired = append(l.retired, n)
		}
		return failed
	})
	l.retired = slices.DeleteFunc(l.retired, func(n *nic) bool {
		for _, r := range n.registrations {
			if r.users > 0 {
				return false
			}
		}
		l.retireErr = errors.Join(l.retireErr, n.close())
		return true
	})
}

func (n *nic) close() error {
	n.unwatch()
	err := n.port.Close()
	for _, r := range n.registrations {
		err = errors.Join(err, r.close())
	}
	return err
}
