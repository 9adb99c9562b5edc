package compat

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"regexp"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/proctest"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

// A transcript is a whole stream over tcp, as version 1 of both ends spoke it. It is never recorded
// again: today's consumer must take it from the old producer, and today's producer must serve the old consumer.
type transcript struct {
	Exchanges  map[string]*exchange `json:"exchanges"` // by verb
	LastCredit []byte               `json:"last_credit"`
	Sockets    []socket             `json:"sockets"`
}

type exchange struct {
	Request json.RawMessage `json:"request"`
	Reply   json.RawMessage `json:"reply"`
}

type socket struct {
	FromConsumer []byte `json:"from_consumer"`
	FromProducer []byte `json:"from_producer"`
}

const (
	helloSize  = 36
	answerSize = 2
	headerSize = 208
)

func recordedFrames() *pipelinetest.Source {
	return &pipelinetest.Source{
		Format: pipeline.Format{Kind: "sample", Type: pipeline.Uint16, Shape: []int{2, 3}, Size: 12, Rate: pipeline.Rate{Num: 30, Den: 1},
			Clock: pipeline.TAI, Attrs: map[string]string{"a": "b"}},
		Slots: 4,
		Frames: []pipelinetest.Frame{
			{Data: []byte("twelve bytes"), Sequence: 1<<32 - 1, Captured: time.Unix(1, 2), Metadata: []byte("meta")},
			{Data: []byte("short"), Sequence: 1 << 32, Captured: time.Unix(3, 4), Flags: pipeline.Incomplete},
		},
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func setUp(t *testing.T) (transcript, *nats.Conn) {
	nc := must(nats.Connect(proctest.NATS(t)))
	t.Cleanup(nc.Close)
	return proctest.ReadJSON[transcript](t, "testdata/wire-v1.json"), nc
}

// text finds a text field of a message.
func text(message []byte, key string) []byte {
	return regexp.MustCompile(`"` + key + `":\s*"([^"]*)"`).FindSubmatch(message)[1]
}

// keepsFields checks that today's message has every field of the old one, with the same type.
func keepsFields(t *testing.T, path string, old, now any) {
	if message, ok := old.(json.RawMessage); ok {
		if json.Unmarshal(message, &old) != nil || json.Unmarshal(now.([]byte), &now) != nil {
			t.Errorf("%s is not JSON", path)
		}
	}
	fields, _ := old.(map[string]any)
	if fmt.Sprintf("%T", old) != fmt.Sprintf("%T", now) {
		t.Errorf("%s was %v, and is %v", path, old, now)
		return
	}
	for key, value := range fields {
		keepsFields(t, path+"."+key, value, now.(map[string]any)[key])
	}
}

func TestOldProducer(t *testing.T) {
	old, nc := setUp(t)
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	requests := must(nc.SubscribeSync("penstock.v1.*.s"))
	var got *pipelinetest.Recording
	done := make(chan error)
	go func() {
		var err error
		got, err = pipelinetest.Run(t.Context(), stages.Subscribe(nc, "s", stages.Slots(4)))
		done <- err
	}()
	answer := func(verb string) []byte {
		m, e := must(requests.NextMsg(proctest.Patience)), old.Exchanges[verb]
		for m.Subject != "penstock.v1."+verb+".s" { // an earlier request, asked again
			m = must(requests.NextMsg(proctest.Patience))
		}
		keepsFields(t, verb, e.Request, m.Data)
		address := text(old.Exchanges["describe"].Reply, "address")
		if err := m.Respond(bytes.ReplaceAll(e.Reply, address, []byte(listener.Addr().String()))); err != nil {
			t.Fatal(err)
		}
		return m.Data
	}

	answer("describe")
	token := text(answer("join"), "token")
	var sockets []net.Conn
	for _, s := range old.Sockets {
		c, hello := must(listener.Accept()), make([]byte, helloSize)
		defer c.Close()
		if must(io.ReadFull(c, hello)); string(hello) != string(s.FromConsumer[:helloSize-len(token)])+string(token) {
			t.Fatalf("the hello is %q", hello)
		}
		sockets = append(sockets, c)
	}
	must(sockets[0].Write(old.Sockets[0].FromProducer[:answerSize]))
	answer("ready")
	must(sockets[1].Write(old.Sockets[1].FromProducer))
	must(sockets[0].Write(old.Sockets[0].FromProducer[answerSize:]))
	if err, want := <-done, recordedFrames(); err != nil || !got.Format.Equal(want.Format) || fmt.Sprint(got.Frames) != fmt.Sprint(want.Frames) {
		t.Errorf("got %+v and %v: %v", got.Format, got.Frames, err)
	}
}

func TestOldConsumer(t *testing.T) {
	old, nc := setUp(t)
	publisher, done := stages.Publish(nc, "s", stages.OverLink("tcp")), make(chan error)
	go func() { done <- pipelinetest.Into(t.Context(), recordedFrames(), publisher) }()
	oldEpoch, epoch := text(old.Exchanges["describe"].Reply, "epoch"), []byte(nil)
	replies := must(nc.SubscribeSync("penstock.v1.reply.s.old"))
	ask := func(verb string) (reply []byte) {
		e := old.Exchanges[verb]
		proctest.Eventually(t, "an answer to "+verb, func() bool {
			if err := nc.PublishRequest("penstock.v1."+verb+".s", replies.Subject, bytes.ReplaceAll(e.Request, oldEpoch, epoch)); err != nil {
				t.Fatal(err)
			}
			m, err := replies.NextMsg(proctest.Patience)
			if err == nil {
				reply = m.Data
			}
			return err == nil
		})
		keepsFields(t, "the answer to "+verb, e.Reply, reply)
		return reply
	}

	offer := ask("describe")
	epoch = text(offer, "epoch")
	ask("join")
	var sockets []net.Conn
	for _, s := range old.Sockets {
		c := must(net.Dial("tcp", string(text(offer, "address"))))
		defer c.Close()
		must(c.Write(s.FromConsumer[:helloSize]))
		sockets = append(sockets, c)
	}
	if answer := readN(sockets[0], answerSize); !bytes.Equal(answer, old.Sockets[0].FromProducer[:answerSize]) {
		t.Fatalf("the answer on the link is %v", answer)
	}
	ask("ready")
	if got, want := readPieces(sockets[1]), readPieces(bytes.NewReader(old.Sockets[1].FromProducer)); got != want {
		t.Errorf("the frames are\n%s\nbut were\n%s", got, want)
	}
	if got, want := readEnd(sockets[0]), readEnd(bytes.NewReader(old.Sockets[0].FromProducer[answerSize:])); got != want {
		t.Errorf("END is\n%s\nbut was\n%s", got, want)
	}
	if err := nc.Publish("penstock.v1.credit.s", old.LastCredit); err != nil {
		t.Fatal(err)
	}
	if err, c := <-done, publisher.Report().Consumers; err != nil || len(c) != 1 || c[0].State != "ended" || c[0].Frames != 2 || c[0].Bytes != 17 {
		t.Errorf("%+v: %v", c, err)
	}
}

func readN(r io.Reader, n int) []byte {
	b := make([]byte, n)
	must(io.ReadFull(r, b))
	return b
}

// readPieces reads the two frames, however they are grouped into segments, without this run's times.
func readPieces(r io.Reader) (pieces string) {
	for n := 0; n < 2; {
		headers := readN(r, headerSize*int(binary.LittleEndian.Uint32(readN(r, 4))))
		for ; len(headers) > 0; headers, n = headers[headerSize:], n+1 {
			descriptor := headers[16:headerSize]
			clear(descriptor[32:48])
			clear(descriptor[108:112])
			pieces += fmt.Sprintf("%x %q\n", headers[:headerSize], readN(r, int(binary.LittleEndian.Uint32(headers[12:]))))
		}
	}
	return pieces
}

// readEnd returns the ending, the number of transfers and the drops.
func readEnd(r io.Reader) string {
	for {
		if m := readN(r, int(binary.LittleEndian.Uint16(readN(r, 2)))); m[0] == 2 && m[1] != 0 {
			return fmt.Sprintf("%x %x", m[1], m[12:52])
		}
	}
}
