package e2e

import (
	"bufio"
	"encoding/json"
	"os"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// A browser is one tab of a headless Chromium, driven over its debugging pipe. The tests need only a few commands, and a client
// library would take a minute to compile.
type browser struct {
	t       *testing.T
	to      *os.File
	from    *os.File
	reader  *bufio.Reader
	session string
	calls   int
	// events holds the parameters of the events so far, by method.
	events map[string][]string
}

func openBrowser(t *testing.T, url string) *browser {
	p := proctest.Command(t, testenv.Tool(t, "chromium"), "--headless", "--remote-debugging-pipe", "--disable-gpu", "--disable-quic", "--no-first-run",
		"--disable-background-networking", "--disable-component-update", "--disable-sync", "--window-size=1440,1000", "--user-data-dir="+t.TempDir())
	if os.Geteuid() == 0 {
		p.Cmd.Args = append(p.Cmd.Args, "--no-sandbox")
	}
	commands, to, err1 := os.Pipe()
	from, answers, err2 := os.Pipe()
	if err1 != nil || err2 != nil {
		t.Fatal(err1, err2)
	}
	p.Cmd.ExtraFiles = []*os.File{commands, answers}
	p.Start()
	commands.Close()
	answers.Close()
	t.Cleanup(func() { to.Close(); p.Wait(); from.Close() }) // it ends with its pipe

	b := &browser{t: t, to: to, from: from, reader: bufio.NewReader(from), events: map[string][]string{}}
	var tab struct{ TargetID, SessionID string }
	b.call("Target.createTarget", map[string]any{"url": "about:blank"}, &tab)
	b.call("Target.attachToTarget", map[string]any{"targetId": tab.TargetID, "flatten": true}, &tab)
	b.session = tab.SessionID
	for _, domain := range []string{"Runtime", "Network", "Log"} {
		b.call(domain+".enable", nil, &struct{}{})
	}
	b.call("Page.navigate", map[string]any{"url": url}, &struct{}{})
	return b
}

func (b *browser) call(method string, params map[string]any, result any) {
	b.t.Helper()
	b.calls++
	request, _ := json.Marshal(struct {
		ID      int            `json:"id"`
		Method  string         `json:"method"`
		Params  map[string]any `json:"params,omitempty"`
		Session string         `json:"sessionId,omitempty"`
	}{b.calls, method, params, b.session})
	_, err := b.to.Write(append(request, 0))
	for _ = b.from.SetReadDeadline(time.Now().Add(proctest.Patience)); err == nil; {
		var text []byte
		if text, err = b.reader.ReadBytes(0); err != nil {
			break
		}
		var message struct {
			ID             int
			Method         string
			Params, Result json.RawMessage
		}
		if err = json.Unmarshal(text[:len(text)-1], &message); message.ID == b.calls {
			if message.Result != nil { // or the page was being replaced, and the caller asks again
				err = json.Unmarshal(message.Result, result)
			}
			break
		}
		b.events[message.Method] = append(b.events[message.Method], string(message.Params))
	}
	if err != nil {
		b.t.Fatalf("%s: %v", method, err)
	}
}

// until waits for a JavaScript expression to be true. In it, $ finds an element and text gives its text.
func (b *browser) until(expression string) {
	b.t.Helper()
	const helpers = `const $ = s => document.querySelector(s), text = s => $(s).innerText;`
	proctest.Eventually(b.t, expression, func() bool {
		var answer struct{ Result struct{ Value any } }
		time.Sleep(40 * time.Millisecond)
		b.call("Runtime.evaluate", map[string]any{"expression": "{" + helpers + "!!(" + expression + ")}"}, &answer)
		return answer.Result.Value == true
	})
}
