//go:build unix

package e2e

import (
	"bytes"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/stages"
)

const tinyClip = tinyHeader + "FRAME\nabcdFRAME\nefgh"

// A folder is a place to type shell commands, with the three programs on the PATH and a NATS server of its own.
type folder struct {
	*testing.T
	path, url string
}

func newFolder(t *testing.T, url, setup string) folder {
	f := folder{t, t.TempDir(), url}
	f.shell(setup).Exits(0)
	return f
}

func (f folder) shell(script string) *proctest.Process {
	for _, name := range []string{"producer", "consumer"} {
		proctest.Bin(f.T, name)
	}
	path := filepath.Dir(proctest.Bin(f.T, "penstock")) + string(filepath.ListSeparator) + os.Getenv("PATH")
	p := proctest.Command(f.T, testenv.Tool(f.T, "bash"), "-ec", script).Env("NATS_URL="+f.url, "PATH="+path, "CLIP="+tinyClip)
	p.Cmd.Dir = f.path
	return p.Start()
}

// contents returns what each regular file holds, hidden ones too.
func (f folder) contents() map[string]string {
	files := map[string]string{}
	err := filepath.WalkDir(f.path, func(path string, d fs.DirEntry, err error) error {
		if err == nil && d.Type().IsRegular() {
			files[strings.TrimPrefix(path, f.path+"/")] = string(readAll(f, path))
		}
		return err
	})
	testenv.NoError(f, err)
	return files
}

func TestNoFlagDestroysAFile(t *testing.T) {
	t.Parallel()
	url := proctest.NATS(t)
	const setup = `printf %s "$CLIP" | tee in.y4m keep.y4m p.consumer p.producer >/dev/null; touch empty.raw piped
		echo '{"global": {}}' >rec.sigmf-meta; echo '<svg xmlns="http://www.w3.org/2000/svg"/>' >logo.svg; echo "// mine" >gain.cu
		ln in.y4m hard.json; ln -s in.y4m soft.json; ln -s new.raw dangling.json; ln -s gain.cu gain.raw; ln -s . here`
	const same, otherKind = "are the same file", "exists, and is not"
	for command, text := range map[string]string{
		"producer s in.y4m --graph in.y4m":                                same,
		"producer s in.y4m --report hard.json":                            same,
		"producer s in.y4m --report soft.json":                            same,
		"producer s - --report in.y4m <in.y4m":                            same,
		"producer s in.y4m --report - >>in.y4m":                           same,
		"producer s empty.raw --video-layout 2x2:mono --report empty.raw": same,
		"consumer s --report keep.y4m":                                    otherKind,
		"consumer s --report keep.y4m --overwrite":                        otherKind,
		"consumer s --report rec.sigmf-meta":                              otherKind,
		"consumer s --graph soft.json":                                    otherKind,
		"consumer s new.raw --report new.raw":                             same,
		"consumer s new.raw --report here/new.raw":                        same,
		"consumer s new.raw --report dangling.json":                       same,
		"consumer s new.sigmf-meta --graph new.sigmf-data":                same,
		"consumer s new.png --report new.png":                             same,
		"consumer s --report x --graph x":                                 same,
		"consumer s - --report /dev/stdout >piped":                        same,
		"consumer s - --report -":                                         same,
		"consumer s --report here":                                        "is a folder",
		"penstock bench --svg keep.y4m":                                   otherKind,
		"penstock bench --svg logo.svg":                                   otherKind,
		"penstock bench --cpu-profile p":                                  otherKind,
		"penstock bench --cpu-profile q --svg q.producer":                 same,
		"penstock doctor --save keep.y4m":                                 otherKind,
		"penstock doctor --save piped >piped":                             same,
	} {
		t.Run(command, func(t *testing.T) {
			f := newFolder(t, url, setup)
			before := f.contents()
			// These flags only keep a run short that is wrongly allowed.
			short := map[string]string{"producer": " --timeout 1s", "consumer": " --timeout 1s"}[strings.Fields(command)[0]]
			if strings.Contains(command, "bench") {
				short = " --sizes 64 --duration 10ms"
			}
			f.shell(command+short).Exits(2, text)
			if after := f.contents(); !maps.Equal(before, after) {
				t.Errorf("the folder held %q, and now holds %q", before, after)
			}
		})
	}
}

func TestADocumentReplacesAnEarlierOneOfItsKind(t *testing.T) {
	t.Parallel()
	f := newFolder(t, proctest.NATS(t), "echo earlier >log")
	f.shell(`for n in 2 3; do
			producer s pattern --frames $n --report sent.json --graph sent.mmd &
			consumer s --report got.json --graph /dev/stderr 2>>log; wait $!
			penstock bench --sizes 64 --duration 10ms --svg chart.svg --cpu-profile cpu
			penstock doctor --save facts.json
		done`).Exits(0)
	for _, name := range []string{"sent.json", "got.json"} {
		if r := proctest.ReadJSON[stages.ProducerReport](t, filepath.Join(f.path, name)); r.Frames != 3 {
			t.Errorf("%s counts %d frames", name, r.Frames)
		}
	}
	if log := f.contents()["log"]; !strings.HasPrefix(log, "earlier\n") || strings.Count(log, "flowchart") != 2 {
		t.Errorf("the log holds:\n%s", log)
	}
}

func TestAFileThatAppearsDuringARunIsKept(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string]string{"late.y4m": "--report late.y4m", "late.png": "late.png"} {
		f := newFolder(t, proctest.NATS(t), `printf %s "$CLIP" >in.y4m`)
		consumer := f.shell("exec consumer s " + flags).AwaitLog("waiting for a producer")
		f.shell("cp in.y4m " + name + "; exec producer s in.y4m")
		if consumer.Exits(2, "exists"); f.contents()[name] != tinyClip {
			t.Errorf("%s holds %q", name, f.contents()[name])
		}
	}
}

func TestAWaitingConsumerLeavesAnothersRecordingAlone(t *testing.T) {
	t.Parallel()
	f := newFolder(t, proctest.NATS(t), `printf %s "$CLIP" >in.y4m`)
	for stream, code := range map[string]int{"stopped": 0, "joined": 1} {
		out := stream + ".raw"
		waiting := f.shell("exec consumer " + stream + " " + out).AwaitLog("waiting for a producer")
		f.shell("producer s in.y4m & consumer s --overwrite " + out + "; wait $!").Exits(0)
		if stream == "stopped" {
			waiting.Signal(syscall.SIGTERM)
		} else {
			f.shell("exec producer joined pattern --frames 1")
		}
		if waiting.Exits(code); f.contents()[out] != "abcdefgh" {
			t.Errorf("after the first consumer %s, the folder holds %q", stream, f.contents())
		}
	}
}

func TestAnOldRecordingStaysUntilTheFirstFrameIsWritten(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, producer, flags string
		code                  int
	}{
		{"the link is unavailable", "pattern:video --link local", "--link tcp", 3},
		{"the policy is refused", "pattern:video --slots 1", "--policy drop", 1},
		{"the stream has no frame", "header.y4m", "", 0},
		{"the stream fails first", "cut.y4m", "", 1},
	} {
		for _, output := range []string{"keep.raw", "keep.y4m", "keep.npy", "keep.png"} {
			t.Run(c.name+" "+output, func(t *testing.T) {
				f := newFolder(t, proctest.NATS(t), `echo precious >`+output+`; head -1 <<<"$CLIP" >header.y4m; head -c -12 <<<"$CLIP" >cut.y4m`)
				before := f.contents()
				f.shell("exec producer s --memory host " + c.producer)
				f.shell("exec consumer s --memory host --overwrite " + output + " " + c.flags).Exits(c.code)
				if after := f.contents(); !maps.Equal(before, after) {
					t.Errorf("the folder held %q, and now holds %q", before, after)
				}
			})
		}
	}
}

func TestOverwriteReplacesWhatALinkLeadsToAndKeepsItPrivate(t *testing.T) {
	t.Parallel()
	f := newFolder(t, proctest.NATS(t), `printf %s "$CLIP" >in.y4m; echo old >real.raw; chmod 600 real.raw; ln -s real.raw link.raw`)
	f.shell("producer s in.y4m & consumer s link.raw --overwrite; wait $!").Exits(0)
	info, err := os.Stat(filepath.Join(f.path, "real.raw"))
	if files := f.contents(); err != nil || len(files) != 2 || files["real.raw"] != "abcdefgh" || info.Mode().Perm() != 0o600 {
		t.Errorf("the folder holds %q, and the recording has the mode %v: %v", files, info.Mode(), err)
	}
}

// blockedConsumer starts a consumer whose output is a full pipe, so that it cannot finish until the test reads.
func blockedConsumer(t *testing.T) (consumer *proctest.Process, output *os.File) {
	url := proctest.NATS(t)
	output, pipe, err := os.Pipe()
	testenv.NoError(t, err)
	defer pipe.Close()
	t.Cleanup(func() { output.Close() })
	proctest.Producer(t, url, "s", "pattern", "--memory", "host").Start()
	consumer = proctest.Consumer(t, url, "s", "-", "--slots", "2", "--memory", "host")
	consumer.Cmd.Stdout = pipe
	consumer.Start()
	testenv.Must(output.Read(make([]byte, 1)))
	return consumer, output
}

func TestSignalsThatComeTogetherCountAsOne(t *testing.T) {
	t.Parallel()
	for name, signals := range map[string][]syscall.Signal{
		"timeout": {syscall.SIGTERM, syscall.SIGINT}, // two of one kind might be merged by the kernel
		"hang-up": {syscall.SIGHUP},
	} {
		t.Run(name, func(t *testing.T) {
			consumer, output := blockedConsumer(t)
			for _, s := range signals {
				consumer.Signal(s)
			}
			var rest bytes.Buffer
			testenv.Must(rest.ReadFrom(output))
			if r := consumer.Exits(0).Report(); r.Bytes != uint64(1+rest.Len()) || len(r.Dropped) > 0 {
				t.Errorf("it wrote %d bytes, and reports %+v", 1+rest.Len(), r)
			}
		})
	}
}

func TestALaterSignalAbandonsAStuckWriteAndStillReports(t *testing.T) {
	t.Parallel()
	consumer, _ := blockedConsumer(t)
	proctest.Eventually(t, "the consumer to give up", func() bool {
		_ = consumer.Cmd.Process.Signal(syscall.SIGTERM) // it may have just exited
		time.Sleep(100 * time.Millisecond)
		return consumer.Exited()
	})
	if r := consumer.Exits(1, "interrupted twice").Report(); r.Path == nil {
		t.Errorf("it reports %+v", r)
	}
}

func TestOneSignalEndsAConsumerWhosePipeIsNotRead(t *testing.T) {
	t.Parallel()
	consumer, _ := blockedConsumer(t)
	consumer.Signal(syscall.SIGTERM)
	if r := consumer.Exits(1, "took no frame for 5s").Report(); r.Path == nil {
		t.Errorf("it reports %+v", r)
	}
}

func TestAWaitForAFIFOEnds(t *testing.T) {
	t.Parallel()
	for _, command := range []string{
		"producer s fifo", "producer s /dev/null --radar-cfg fifo", "producer s /dev/null --sdp fifo --protocol rtp",
		"consumer s fifo", "consumer s --report fifo",
	} {
		t.Run(command, func(t *testing.T) {
			t.Parallel()
			f := newFolder(t, proctest.NATS(t), "mkfifo fifo")
			f.shell("exec "+command+" --timeout 100ms").Exits(1, "the other end of the FIFO", "timed out after 100ms")
			// With no GPU, the line about the ring comes once the signals are being handled.
			waiting := f.shell("CUDA_VISIBLE_DEVICES= exec " + command).AwaitLog("the ring is in host memory")
			waiting.Signal(syscall.SIGTERM)
			waiting.Exits(1, "the other end of the FIFO", "interrupted")
		})
	}
}

func TestARawFileIsNotContinuedInAnotherLayout(t *testing.T) {
	t.Parallel()
	f := newFolder(t, proctest.NATS(t), "")
	consumer := f.shell("exec consumer s out.raw --follow")
	f.shell("for n in 1 2; do producer s pattern --frames 2 --frame-bytes 100; done").Exits(0)
	f.shell("exec producer s pattern --frames 2 --frame-bytes 150")
	consumer.Exits(1, "after 4 frames the format changed from pattern uint8[100] to pattern uint8[150]")
	if n := len(f.contents()["out.raw"]); n != 400 {
		t.Errorf("the file has %d bytes", n)
	}
}

func TestNPYInventsNoData(t *testing.T) {
	t.Parallel()
	f := newFolder(t, proctest.NATS(t), "")
	f.shell(`producer s pattern:video --video-layout 64x64:nv12 --frames 10 & consumer s each.npy --process rgb:32x32; wait $!
		producer s pattern:video --video-layout 64x64:nv12 --frames 10 & consumer s batched.npy --process rgb:32x32,batch:8; wait $!`).Exits(0)
	if files := f.contents(); !strings.Contains(files["batched.npy"], "'shape': (10, 32, 32, 3)") || files["batched.npy"] != files["each.npy"] {
		t.Errorf("in batches, the file begins %.128q", files["batched.npy"])
	}
	for _, out := range []string{"out.npy", "out.raw"} {
		f.shell("consumer s --process range-doppler,cfar --timeout 1s "+out).Exits(2, "write them to a .jsonl or .npz file")
	}

	meta := testenv.Sample(t, "iq/V16-beacon-NB-IoT-uplink.sigmf-meta")
	f.shell("producer s '" + meta + "' & consumer s iq.npy; wait $!").Exits(0)
	samples := readAll(t, strings.TrimSuffix(meta, "meta")+"data")
	if file := f.contents()["iq.npy"]; !strings.Contains(file, "'shape': (512000, 2)") || file[256:] != string(samples) {
		t.Errorf("the IQ file has %d bytes, and begins %.128q", len(file), file)
	}
}
