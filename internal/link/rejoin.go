package link

import "sync"

// A Rejoin tells Dial about the consumer's earlier connections. A Path is zero if there is no such connection.
type Rejoin struct {
	Open   Path        // the one that the new connection is to replace
	Broken Path        // the last one that broke, unless its route is known to be of no more interest
	Dead   *DeadRoutes // may be nil
	Trial  bool        // Dial must fail unless it has a better path than Open
}

// maxDeadRoutes bounds a DeadRoutes, as peers choose the addresses in it.
const maxDeadRoutes = 4096

// DeadRoutes holds the routes that led nowhere when a stream last tried them. Finding that out takes seconds, which the
// process's other streams are spared. It is safe for concurrent use, and a nil one remembers nothing.
type DeadRoutes struct {
	mu  sync.Mutex
	ids map[string]bool
}

// Has reports whether a route was dead when it was last tried.
func (d *DeadRoutes) Has(id string) bool {
	if d == nil {
		return false
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.ids[id]
}

// Set records the result of trying a route.
func (d *DeadRoutes) Set(id string, dead bool) {
	if d == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if !dead {
		delete(d.ids, id)
		return
	}
	if d.ids == nil || len(d.ids) >= maxDeadRoutes {
		d.ids = map[string]bool{}
	}
	d.ids[id] = true
}
