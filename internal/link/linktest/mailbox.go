package linktest

import (
	"bytes"
	"encoding/binary"
	"sync"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// mailboxOf connects a pair, and skips the test if the link has no mailbox.
func mailboxOf(t *testing.T, s Setup) (link.Poster, link.Mailbox) {
	p := Connected(t, s, 2, 64)
	poster, posts := p.Receiver.(link.Poster)
	mailbox, collects := p.Sender.(link.Mailbox)
	if posts != collects {
		t.Fatal("only one end of the link has a mailbox")
	} else if !posts {
		t.Skip("this link has no mailbox")
	}
	return poster, mailbox
}

// letter returns the nth message for a mailbox. It begins with n, and its length and its other bytes follow from that.
func letter(n uint64) []byte {
	b := bytes.Repeat([]byte{byte(n)}, []int{8, flow.MaxMessage, 9 + int(n%200)}[n%3])
	binary.LittleEndian.PutUint64(b, n)
	return b
}

func testMailboxKeepsTheNewest(t *testing.T, s Setup) {
	poster, mailbox := mailboxOf(t, s)
	for n := uint64(0); n < 40; {
		if got := testenv.Must(mailbox.Collect(n%2 == 0)); got != nil {
			t.Fatalf("an empty mailbox gave %d bytes", len(got))
		}
		for range 1 + n%4 {
			n++
			poster.Post(letter(n))
		}
		got := testenv.Must(mailbox.Collect(false))
		for i := range uint64(3) {
			poster.Post(letter(100 + i)) // these must not change what has been collected
		}
		if !bytes.Equal(got, letter(n)) {
			t.Fatalf("it did not give message %d, which is the newest", n)
		}
		testenv.Must(mailbox.Collect(false))
	}
	message := letter(1)
	round := func() {
		testenv.Must(mailbox.Collect(true))
		poster.Post(message)
	}
	if n := testing.AllocsPerRun(2000, round); n > 0 { // nobody reads the wake-ups, and that must not block either
		t.Errorf("%v allocations for each message", n)
	}
}

// The consumer posts in bursts while the producer collects. The last message of each burst must wake the producer.
func testMailboxLosesNoWakeup(t *testing.T, s Setup) {
	poster, mailbox := mailboxOf(t, s)
	var mu sync.Mutex
	var newest uint64
	collected := make(link.Wakeup, 1)
	collect := func(wake bool) {
		mu.Lock()
		defer mu.Unlock()
		if got, err := mailbox.Collect(wake); err != nil {
			t.Error(err)
		} else if got != nil {
			n := binary.LittleEndian.Uint64(got)
			if n <= newest || !bytes.Equal(got, letter(n)) {
				t.Errorf("after message %d came one of %d bytes, which is old or torn", newest, len(got))
			}
			newest = n
			collected.Signal()
		}
	}
	mailbox.OnMail(func() { collect(true) })
	timeout := time.After(Timeout)
	for n := uint64(0); n < 1000; {
		for range 1 + n%7 {
			if n%5 == 0 {
				collect(false) // as a producer does that is awake anyway
			}
			n++
			poster.Post(letter(n))
		}
		for seen := uint64(0); seen != n; {
			select {
			case <-collected:
			case <-timeout:
				t.Fatalf("message %d woke nobody", n)
			}
			mu.Lock()
			seen = newest
			mu.Unlock()
		}
	}
}
