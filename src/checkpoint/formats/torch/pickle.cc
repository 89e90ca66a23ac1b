#include "checkpoint/formats/torch/pickle.h"

#include <map>

#include "checkpoint/byte_reader.h"

namespace stretto {
namespace {

using Kind = PickleValue::Kind;

// A tensor takes about 25 instructions.
constexpr int kMaxInstructions = 2'000'000;

enum class Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinPersId = 'Q',
  kReduce = 'R',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8A,
  kShortBinUnicode = 0x8C,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
};

class Unpickler {
 public:
  Unpickler(std::span<const std::byte> bytes, std::string_view name) : input_(bytes, name), name_(name) {}

  Pickle read() && {
    for (int count = 0; count < kMaxInstructions; ++count) {
      const auto opcode = input_.read<Opcode>();
      if (opcode == Opcode::kStop) {
        pickle_.root = &top();
        return std::move(pickle_);
      }
      step(opcode);
    }
    fail("{} has a pickle of more than {} instructions", name_, kMaxInstructions);
  }

 private:
  using Items = std::vector<const PickleValue*>;

  void step(Opcode opcode) {
    switch (opcode) {
      case Opcode::kProto: input_.skip(1); return;
      case Opcode::kFrame: input_.skip(8); return;
      case Opcode::kMark: return marks_.push_back(stack_.size());

      case Opcode::kNone: return push({});
      case Opcode::kBinFloat: input_.skip(8); return push({});
      case Opcode::kNewFalse: return push_integer(0);
      case Opcode::kNewTrue: return push_integer(1);
      case Opcode::kBinInt1: return push_integer(input_.read<uint8_t>());
      case Opcode::kBinInt2: return push_integer(input_.read<uint16_t>());
      case Opcode::kBinInt: return push_integer(input_.read<int32_t>());
      case Opcode::kLong1: return push_long(input_.take(input_.read<uint8_t>()));
      case Opcode::kShortBinUnicode: return push_string(input_.read<uint8_t>());
      case Opcode::kBinUnicode: return push_string(input_.read<uint32_t>());

      case Opcode::kEmptyTuple:
      case Opcode::kEmptyList: return push_items(Kind::kSequence, {});
      case Opcode::kEmptyDict: return push_items(Kind::kDict, {});
      case Opcode::kTuple1: return push_items(Kind::kSequence, pop(1));
      case Opcode::kTuple2: return push_items(Kind::kSequence, pop(2));
      case Opcode::kTuple3: return push_items(Kind::kSequence, pop(3));
      case Opcode::kTuple: return push_items(Kind::kSequence, pop_to_mark());
      case Opcode::kAppend: return extend(Kind::kSequence, pop(1));
      case Opcode::kAppends: return extend(Kind::kSequence, pop_to_mark());
      case Opcode::kSetItem: return extend(Kind::kDict, pop(2));
      case Opcode::kSetItems: return extend(Kind::kDict, pop_to_mark());

      case Opcode::kBinPut: return remember(input_.read<uint8_t>());
      case Opcode::kLongBinPut: return remember(input_.read<uint32_t>());
      case Opcode::kMemoize: return remember(memo_.size());
      case Opcode::kBinGet: return recall(input_.read<uint8_t>());
      case Opcode::kLongBinGet: return recall(input_.read<uint32_t>());

      case Opcode::kGlobal: {
        const std::string_view module = input_.line();
        return push({.kind = Kind::kGlobal, .text = input_.line(), .module = module});
      }
      case Opcode::kStackGlobal: {
        const Items parts = pop(2);
        return push({.kind = Kind::kGlobal, .text = parts[1]->text, .module = parts[0]->text});
      }
      case Opcode::kReduce: return push_call(pop(2));
      case Opcode::kBuild: pop(1); return;  // An object's attributes; a state dict keeps its modules' versions there.
      case Opcode::kBinPersId: return push_items(Kind::kStored, pop(1));
      default: fail("{} holds more than tensors (pickle opcode {:#04x})", name_, static_cast<unsigned>(opcode));
    }
  }

  void require(bool condition) const {
    if (!condition) fail("{} has a damaged pickle", name_);
  }

  void push(PickleValue value) { stack_.push_back(&pickle_.values.emplace_back(std::move(value))); }
  void push_integer(int64_t integer) { push({.kind = Kind::kInteger, .integer = integer}); }
  void push_string(size_t size) { push({.kind = Kind::kString, .text = as_text(input_.take(size))}); }
  void push_items(Kind kind, Items items) { push({.kind = kind, .items = std::move(items)}); }

  void push_long(std::span<const std::byte> twos_complement) {
    require(twos_complement.size() <= sizeof(int64_t));
    if (twos_complement.empty()) return push_integer(0);
    int64_t integer = twos_complement.back() >= std::byte{0x80} ? -1 : 0;
    std::memcpy(&integer, twos_complement.data(), twos_complement.size());
    push_integer(integer);
  }

  void push_call(Items call) {
    if (call[0]->module == "collections" && call[0]->text == "OrderedDict" && call[1]->items.empty()) {
      return push_items(Kind::kDict, {});
    }
    push_items(Kind::kCall, std::move(call));
  }

  PickleValue& top() {
    require(!stack_.empty());
    return *stack_.back();
  }

  Items pop(size_t count) {
    require(count <= stack_.size());
    Items items(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  Items pop_to_mark() {
    require(!marks_.empty() && marks_.back() <= stack_.size());
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return pop(count);
  }

  void extend(Kind kind, const Items& items) {
    require(top().kind == kind && (kind != Kind::kDict || items.size() % 2 == 0));
    top().items.insert(top().items.end(), items.begin(), items.end());
  }

  void remember(size_t key) { memo_[key] = &top(); }

  void recall(size_t key) {
    require(memo_.contains(key));
    stack_.push_back(memo_[key]);
  }

  ByteReader input_;
  std::string_view name_;
  Pickle pickle_;
  std::vector<PickleValue*> stack_;
  std::vector<size_t> marks_;
  std::map<size_t, PickleValue*> memo_;
};

}  // namespace

Pickle parse_pickle(std::span<const std::byte> bytes, std::string_view name) { return Unpickler(bytes, name).read(); }

}  // namespace stretto
