"""Slips outside a fit, along the path of fastai's course.

Each has the code that fails, what the explanation must say, and the same code once its fix has been followed.
"""

from typing import NamedTuple


class Slip(NamedTuple):
    wrong: str  # Code that raises. It runs among the names of `course.py`.
    cause: str  # A pattern for the finding, from its code to its last note
    advice: str  # A pattern for the fix
    edit: tuple[str, str] | str = ""  # The text to replace in `wrong`, or new code; by default the fix is pasted
    then: str = ""  # What must run after a pasted fix

    def followed(self, fix: str) -> str:
        "The code of a user who does as `fix` says."
        if isinstance(self.edit, tuple):
            assert self.edit[0] in self.wrong, self.edit
            return self.wrong.replace(*self.edit)
        return self.edit or f"{fix}\n{self.then}"


FOLDER, FRAME, TABLE = "ImageDataLoaders.from_folder", "ImageDataLoaders.from_df", "TabularDataLoaders.from_df"
NAMES, PATHS = "ImageDataLoaders.from_name_func", "ImageDataLoaders.from_path_func"
BLOCK = "DataBlock((ImageBlock, CategoryBlock)"
INTERPRET = "ClassificationInterpretation.from_learner"

LOADERS = {
    "a misspelt folder": Slip(
        f"{FOLDER}('digit', valid_pct=0.2)", "empty-loader.*digit is not a folder", "'digits'", ("digit", "digits")
    ),
    "no train and valid folders": Slip(
        f"{FOLDER}('digits')", "empty-loader.*digits/train", "valid_pct=0.2", ("')", "', valid_pct=0.2)")
    ),
    "train and valid folders under other names": Slip(
        f"{FOLDER}('split')",
        "holds testing, training",
        "train= and valid=",
        ("')", "', train='training', valid='testing')"),
    ),
    "a folder with no images": Slip(
        f"{FOLDER}('reviews', valid_pct=0.2)", "No items.*reviews holds", "folder that has", ("reviews", "digits")
    ),
    "an archive that was not unpacked": Slip(
        f"{FOLDER}('digits.zip', valid_pct=0.2)", "digits.zip is not a folder", "Unpack", (".zip", "")
    ),
    "an empty list of files": Slip(
        f"{PATHS}('.', get_image_files('digts'), parent_label)", "No items", "wrong path", ("digts", "digits")
    ),
    "a splitter that leaves no training items": Slip(
        f"{BLOCK}, get_y=parent_label, splitter=GrandparentSplitter()).dataloaders(files)",
        "splitter put none",
        "RandomSplitter",
        ("GrandparentSplitter()", "RandomSplitter(valid_pct=0.2)"),
    ),
    "fewer items than a batch": Slip(
        f"{FOLDER}('digits', valid_pct=0.2).show_batch()", "empty-loader.*bs=64", "below 34", ("0.2", "0.2, bs=8")
    ),
    "a DataBlock without get_items": Slip(
        f"{BLOCK}, get_y=parent_label).dataloaders(Path('digits'))",
        "no get_items",
        "get_items=get_image_files",
        ("get_y", "get_items=get_image_files, get_y"),
    ),
    "get_items is called": Slip(
        f"{BLOCK}, get_items=get_image_files('digits'), get_y=parent_label).dataloaders('digits')",
        "get_items must be a function",
        "get_items=get_image_files",
        ("files('digits')", "files"),
    ),
    "a splitter is not called": Slip(
        f"{BLOCK}, get_y=parent_label, splitter=RandomSplitter).dataloaders(files)",
        "split is a function",
        r"RandomSplitter\(\)",
        ("Splitter", "Splitter()"),
    ),
    "a folder as the list of files": Slip(
        f"{NAMES}('.', Path('digits'), lambda name: name[0])",
        "fnames must be a list",
        "get_image_files",
        ("Path(", "get_image_files("),
    ),
    "a label function for names gets a Path": Slip(
        f"{BLOCK}, get_y=lambda x: x[0].isupper()).dataloaders(files)",
        "function.*failed on item digits",
        "x.name",
        ("x[0]", "x.name[0]"),
    ),
    "a label function for paths gets a name": Slip(
        f"{NAMES}('.', files, lambda x: x.parent.name)",
        "function.*failed on item digits",
        "from_path_func",
        ("name_func", "path_func"),
    ),
    "a label function that fails for one file": Slip(
        f"{PATHS}('.', files, lambda x: {{f: 'a' for f in files[1:]}}[x], valid_pct=0)",
        "failed on item digits/one/one_1.png",
        "leave the item out",
        ("'.', files", "'.', files[1:]"),
    ),
    "a label function that returns None": Slip(
        f"{NAMES}('.', files, lambda x: 'one' if 'one' in x else None)",
        "label.*is None",
        "every item",
        ("None", "'other'"),
    ),
    "a pattern that does not match": Slip(
        r"ImageDataLoaders.from_name_re('.', files, r'(.+)_\d+.jpg$')",
        r"finds no label in '\w+.png",
        "matches",
        ("jpg", "png"),
    ),
    "a misspelt label column": Slip(
        f"{FRAME}(labels, 'digits', label_col='labels')", "called 'labels'", "'label' in place", ("'labels'", "'label'")
    ),
    "a column for the split that is not there": Slip(
        f"{FRAME}(labels, 'digits', valid_col='valid')",
        "called 'valid'",
        "'is_valid' in place",
        ("'valid'", "'is_valid'"),
    ),
    "file names without their folder": Slip(
        f"{FRAME}(labels)", "no file.*png", "folder=", ("labels", "labels, folder='digits'")
    ),
    "file names without their ending": Slip(
        f"{FRAME}(labels.assign(file=labels.file.str[:-4]), path='digits')",
        "no file.*there is digits.*png",
        "suff=",
        ("path=", "suff='.png', path="),
    ),
    "the path before the table": Slip(
        f"{FRAME}('digits', labels)", "DataFrame first", "table first", ("'digits', labels", "labels, path='digits'")
    ),
    "a table of files without get_x": Slip(
        f"{BLOCK}, get_y=ColReader('label')).dataloaders(labels)",
        "whole row",
        "get_x=ColReader",
        ("get_y", "get_x=ColReader('file', pref='digits/'), get_y"),
    ),
    "lists of labels for CategoryBlock": Slip(
        f"{BLOCK}, get_y=lambda x: [x.parent.name]).dataloaders(files)",
        "list of labels",
        "MultiCategoryBlock",
        ("Category", "MultiCategory"),
    ),
    "labels of two types": Slip(
        f"{FRAME}(labels.assign(label=[1, 'b'] * 21), 'digits')",
        "different types",
        r"astype\(str\)",
        ("21)", "21).astype(str)"),
    ),
    "text for RegressionBlock": Slip(
        "DataBlock((ImageBlock, RegressionBlock), get_y=lambda x: x.stem[-1]).dataloaders(files)",
        "needs a number",
        "float",
        ("x.stem[-1]", "float(x.stem[-1])"),
    ),
    "a vocabulary that lacks the labels": Slip(
        f"{FOLDER}('digits', valid_pct=0.2, vocab=['One', 'Two', 'Zero'])",
        "not one of the classes",
        "leave it out",
        (", vocab=['One', 'Two', 'Zero']", ""),
    ),
    "images of several sizes": Slip(
        f"{FOLDER}('sizes', valid_pct=0.2, bs=8).show_batch()",
        "bad-item.*size",
        r"item_tfms=Resize\(\d+",
        ("bs=8", "bs=8, item_tfms=Resize(16)"),
    ),
    "a download that is no image": Slip(
        f"{PATHS}('.', files[:7] + [Path('page.jpg')], lambda x: 'a', valid_pct=0, bs=8, seed=1).show_batch()",
        "bad-item.*page.jpg",
        "leave it out",
        ("[:7] + [Path('page.jpg')]", ""),
    ),
    "a misspelt continuous column": Slip(
        f"{TABLE}(wine, procs=Normalize, cont_names=['Ash'], y_names='kind')",
        "called 'Ash'",
        "'ash' in place",
        ("Ash", "ash"),
    ),
    "a misspelt target column": Slip(
        f"{TABLE}(wine, cont_names=['ash'], y_names='kinds')", "called 'kinds'", "'kind' in place", ("kinds", "kind")
    ),
    "text among the continuous columns": Slip(
        f"{TABLE}(wine, procs=[Categorify, Normalize], cont_names=['ash', 'colour'], y_names='kind')",
        "'colour' holds",
        "to cat_names",
        (", 'colour']", "], cat_names=['colour']"),
    ),
    "a question mark for a missing number": Slip(
        f"{TABLE}(wine.assign(ash=['?', *wine.ash[1:]]), procs=[FillMissing, Normalize], cont_names=['ash'], "
        "y_names='kind', valid_idx=[5])",
        r"'ash' holds '\?'",
        "into NaN",
        ("['?', *wine.ash[1:]]", "[np.nan, *wine.ash[1:]]"),
    ),
    "categories without Categorify": Slip(
        f"{TABLE}(wine, procs=[Normalize], cat_names=['colour'], cont_names=['ash'], y_names='kind')",
        "'colour' holds",
        "Add Categorify",
        ("[Normalize]", "[Categorify, Normalize]"),
    ),
    "columns in reverse order": Slip(
        f"{TABLE}(wine, cont_names=['hue', 'ash'], y_names='kind')",
        "reverse",
        "order of the table",
        ("'hue', 'ash'", "'ash', 'hue'"),
    ),
    "a splitter as a table's splits": Slip(
        "TabularPandas(wine, cont_names=['ash'], y_names='kind', splits=RandomSplitter())",
        "split is a function",
        r"RandomSplitter\(\)\(df\)",
        ("Splitter()", "Splitter()(wine)"),
    ),
    "a table for from_csv": Slip("CollabDataLoaders.from_csv(ratings)", "name of a file", "from_df", ("csv", "df")),
    "an item column that is not there": Slip(
        "CollabDataLoaders.from_df(ratings, item_name='name')",
        "called 'name'.*'title'",
        "one of those",
        ("'name'", "'title'"),
    ),
    "the titles in the place of the ratings": Slip(
        "CollabDataLoaders.from_df(ratings[['user', 'rating', 'title']])",
        "'title' holds",
        "is the target",
        ("]])", "]], item_name='title', rating_name='rating')"),
    ),
    "a language model's words as vocab": Slip(
        "TextDataLoaders.from_folder('reviews', valid_pct=0.2, vocab=words().vocab, **TOK)",
        "list of classes",
        "text_vocab=",
        (" vocab", " text_vocab"),
    ),
    "one number for MultiCategoryBlock": Slip(
        "DataBlock((ImageBlock, MultiCategoryBlock), get_y=lambda o: len(o.stem)).dataloaders(files)",
        "list of labels",
        r"\[label\]",
        ("len(o.stem)", "[len(o.stem)]"),
    ),
    "valid_idx beyond the table": Slip(
        f"{TABLE}(wine, cont_names=['ash'], y_names='kind', valid_idx=list(range(800, 900)))",
        "beyond",
        "positions",
        ("800, 900", "150, 178"),
    ),
    "classes for a table's RegressionBlock": Slip(
        f"{TABLE}(wine, cont_names=['ash'], y_names='kind', y_block=RegressionBlock)",
        "'kind' holds",
        "y_block=CategoryBlock",
        ("Regression", "Category"),
    ),
    "ratings with two columns": Slip(
        "CollabDataLoaders.from_df(ratings[['user', 'rating']])",
        "has only 2",
        "Add the missing",
        ("'user', ", "'user', 'title', "),
    ),
    "a validation folder under another name": Slip(
        f"{FOLDER}('split', train='training', bs=8).valid.show_batch()",
        "no items",
        "valid=",
        ("bs", "valid='testing', bs"),
    ),
    "a missing text": Slip(
        "TextDataLoaders.from_df(reviews.assign(review=[None, *reviews.review[1:]]), **TOK)",
        "is missing",
        "dropna",
        ("]])", "]]).dropna(subset=['review'])"),
    ),
    "a column's name as get_x": Slip(
        f"{BLOCK}, get_x='file', get_y=ColReader(1)).dataloaders(labels)",
        "must be functions",
        "ColReader",
        ("'file'", "ColReader('file', pref='digits/')"),
    ),
    "get_items for a list of files": Slip(
        f"{BLOCK}, get_items=get_image_files, get_y=parent_label).dataloaders(files)",
        "already",
        "Leave get_items out",
        ("get_items=get_image_files, ", ""),
    ),
    "a table with no label column": Slip(
        f"{FRAME}(labels[['file']], 'digits')", "no column number 1", "merged", ("]]", "]].merge(labels)")
    ),
    "the label before the file": Slip(
        f"{FRAME}(labels[['label', 'file']], 'digits')",
        "is a folder",
        "fn_col=",
        ("'digits'", "'digits', fn_col='file', label_col='label'"),
    ),
    "a row without tags": Slip(
        f"{FRAME}(labels.assign(label=[np.nan] + ['a b'] * 41), 'digits', label_delim=' ', valid_pct=0)",
        "no labels in column",
        "fillna",
        ("41)", "41).fillna('')"),
    ),
    "a misspelt column in get_x": Slip(
        f"{BLOCK}, get_x=lambda r: 'digits/' + r.fname, get_y=ColReader(1)).dataloaders(labels)",
        "failed on item.*fname",
        "has 'file'",
        ("fname", "file"),
    ),
    "a DataBlock without blocks": Slip(
        "DataBlock(get_y=parent_label).dataloaders(files)",
        "not been turned",
        "blocks=",
        ("get_y", "blocks=(ImageBlock, CategoryBlock), get_y"),
    ),
    "show_batch on a DataBlock": Slip(
        f"{BLOCK}, get_y=parent_label).show_batch()",
        "only a plan",
        "dataloaders",
        (".show", ".dataloaders(files, bs=8).show"),
    ),
    "aug_transforms among the item_tfms": Slip(
        "images(item_tfms=aug_transforms()).show_batch()", "among the item_tfms", "batch_tfms", ("item", "batch")
    ),
    "arrays as a table's splits": Slip(
        "TabularPandas(wine, cont_names=['ash'], splits=(np.arange(99), np.arange(99, 178)))",
        "NumPy arrays",
        "list",
        ("np.arange(99), np.arange(99, 178)", "list(range(99)), list(range(99, 178))"),
    ),
    "a classifier's vocab as the words": Slip(
        "TextDataLoaders.from_df(reviews, text_vocab=texts().vocab, **TOK)",
        "one list of words",
        r"vocab\[0\]",
        (".vocab", ".vocab[0]"),
    ),
    "the text's column after tokenising": Slip(
        "DataBlock(TextBlock.from_df('review', is_lm=True, tok=BaseTokenizer()), "
        "get_x=ColReader('review')).dataloaders(reviews, bs=2)",
        "called 'review'",
        r"ColReader\('text'\)",
        ("Reader('review", "Reader('text"),
    ),
}

LEARNERS = {
    "no loss to infer": Slip(
        "Learner(pytorch(), nn.Linear(13, 3))",
        "takes the loss from",
        "CrossEntropyLossFlat",
        ("3))", "3), loss_func=CrossEntropyLossFlat())"),
    ),
    "masks without codes": Slip(
        "unet_learner(masks(), resnet18, pretrained=False)",
        "how many outputs",
        "codes=",
        ("masks()", "masks(codes=['paper', 'ink'])"),
    ),
    "a table without a target": Slip(
        f"tabular_learner({TABLE}(wine, cont_names=['ash']))",
        "how many outputs",
        "y_names=",
        ("']", "'], y_names='kind'"),
    ),
    "a DataBlock as the loaders": Slip(
        f"Learner({BLOCK}, get_y=parent_label), network())",
        "got a DataBlock",
        "dataloaders",
        ("label)", "label).dataloaders(files)"),
    ),
    "a TabularPandas as the loaders": Slip(
        "tabular_learner(TabularPandas(wine, cont_names=['ash'], y_names='kind')).fit(1)",
        "got a TabularPandas",
        "dataloaders",
        ("'kind')", "'kind').dataloaders()"),
    ),
    "one loader as the loaders": Slip(
        "Learner(pytorch().train, nn.Linear(13, 3))",
        "got a DataLoader",
        r"DataLoaders\(train_dl, valid_dl\)",
        "Learner(DataLoaders(*pytorch().loaders), nn.Linear(13, 3), loss_func=CrossEntropyLossFlat())",
    ),
    "a network that is built already": Slip(
        "vision_learner(images(), resnet18(), pretrained=False)", "built already", "without parentheses", ("18()", "18")
    ),
    "a network without pooling": Slip(
        "vision_learner(images(), lambda **_: network(), pretrained=False)",
        "no pooling",
        r"Learner\(dls, model\)",
        "Learner(images(), network()).fit(1)",
    ),
    "a network that is cut to nothing": Slip(
        "vision_learner(images(), lambda **_: nn.Sequential(simple_cnn()), pretrained=False)",
        "left nothing",
        r"Learner\(dls, model\)",
        "Learner(images(), simple_cnn()).fit(1)",
    ),
    "a name in quotes for unet_learner": Slip(
        "unet_learner(masks(codes=['paper', 'ink']), 'resnet18', pretrained=False)",
        "in quotes",
        "without quotes",
        ("'resnet18'", "resnet18"),
    ),
    "a function of one's own as the architecture": Slip(
        "vision_learner(images(), network)",
        "pretrained=",
        r"Learner\(dls, model\)",
        "Learner(images(), network()).fit(1)",
    ),
    "a misspelt network of timm's": Slip(
        "vision_learner(images(), 'resnet_18', pretrained=False)", "no network called", "list_models", ("_18", "18")
    ),
    "a language model's loaders for a classifier": Slip(
        "classifier(words())", "a language model's", "text_vocab=", ("words()", "texts(text_vocab=words().vocab)")
    ),
    "a classifier's loaders for a language model": Slip(
        "language_model(texts).fit(1)", "a classifier's", "is_lm=True", ("texts", "words")
    ),
    "a metric in the place of the loss": Slip(
        "Learner(images(), network(), accuracy).fit(1)",
        "no-gradient",
        "metrics=accuracy",
        ("accuracy", "metrics=accuracy"),
    ),
    "a table as the loaders": Slip(
        "tabular_learner(wine)",
        "got a DataFrame",
        "TabularDataLoaders.from_df",
        ("wine", f"{TABLE}(wine, cont_names=['ash'], y_names='kind')"),
    ),
    "a function as the model": Slip(
        "Learner(images(), network).fit(1)", "network itself", r"network\(", ("network", "network()")
    ),
    "a method of fastai's first version": Slip("vision().data", "no 'data'", "learn.dls", ("data", "dls")),
}

RESULTS = {
    "Interpretation without the data": Slip(
        f"{INTERPRET}(exported()).confusion_matrix()",
        "empty-loader.*load_learner",
        "learn.dls = dls",
        f"learn = exported(); learn.dls = images(); {INTERPRET}(learn).confusion_matrix()",
    ),
    "Interpretation without a validation set": Slip(
        f"{INTERPRET}(vision(valid_pct=0)).confusion_matrix()", "empty-loader.*split", "valid_pct=0.2", ("=0", "=0.2")
    ),
    "Interpretation is called": Slip(
        "learn = vision(); ClassificationInterpretation(learn)", "not by calling", "from_learner"
    ),
    "Interpretation without labels": Slip(
        f"learn = vision(); {INTERPRET}(learn, dl=learn.dls.test_dl(files)).confusion_matrix()",
        "no-labels",
        "with_labels=True",
        ("(files)", "(files, with_labels=True)"),
    ),
    "a regression's confusion matrix": Slip(
        f"{INTERPRET}(collab())", "names of the classes", " Interpretation.from_learner", ("Classification", "")
    ),
    "more top losses than items": Slip(
        f"{INTERPRET}(vision()).plot_top_losses(20)", "only 8 items", "8 or fewer", ("20", "8")
    ),
    "show_results without the data": Slip(
        "exported().show_results()",
        "empty-loader.*load_learner",
        "with_labels=True",
        "learn = exported(); learn.show_results(dl=learn.dls.test_dl(files, with_labels=True))",
    ),
    "lr_find without the data": Slip(
        "exported().lr_find()",
        "empty-loader.*load_learner",
        "learn.dls = dls",
        "learn = exported(); learn.dls = images(); learn.lr_find(num_it=30, suggest_funcs=None)",
    ),
    "a confusion matrix under PyTorch's loss": Slip(
        f"learn = Learner(images(), network(), nn.CrossEntropyLoss()); {INTERPRET}(learn).confusion_matrix()",
        "one class",
        "CrossEntropyLossFlat",
        then=f"{INTERPRET}(learn).confusion_matrix()",
    ),
    "Interpretation under a loss of one's own": Slip(
        f"{INTERPRET}(Learner(images(), network(), lambda p, y: F.cross_entropy(p, y)))",
        "reduction='none'",
        "an argument reduction",
        ("y: F.cross_entropy(p, y", "y, reduction='mean': F.cross_entropy(p, y, reduction=reduction"),
    ),
    "a plot before any fit": Slip(
        "learn = vision(); learn.recorder.plot_loss()", "nothing to plot", "after a fit", ("; ", "; learn.fit(2); ")
    ),
    "get_preds on PyTorch's loaders": Slip(
        "learn = Learner(pytorch(), nn.Linear(13, 3), CrossEntropyLossFlat()); learn.get_preds()",
        "has PyTorch's",
        "dl=loader",
        ("preds(", "preds(dl=learn.dls.valid"),
    ),
    "a third loader": Slip(
        "learn = vision(); learn.get_preds(ds_idx=2)",
        "no loader number 2",
        "test_dl",
        ("ds_idx=2", "dl=learn.dls.test_dl(files)"),
    ),
    "Interpretation on rows without their target": Slip(
        f"learn = tabular(); {INTERPRET}(learn, dl=learn.dls.test_dl(wine.drop(columns='kind')))",
        "no-labels",
        "target column",
        (".drop(columns='kind')", ""),
    ),
    "validate under SaveModelCallback": Slip(
        "learn = vision().add_cb(SaveModelCallback('accuracy')); learn.fit(1); learn.validate()",
        "watches a fit",
        "removed_cbs",
    ),
    "a loader as ds_idx": Slip(
        "learn = vision(); learn.get_preds(learn.dls.test_dl(files))", "place of ds_idx", "dl=", ("preds(", "preds(dl=")
    ),
    "DataLoaders for get_preds": Slip(
        "vision().get_preds(dl=images())", "whole DataLoaders", "dls.valid", ("images()", "images().valid")
    ),
    "a table for get_preds": Slip("learn, items = tabular(), wine; learn.get_preds(dl=items)", "a table", "test_dl"),
    "files for get_preds": Slip("learn, items = vision(), files; learn.get_preds(dl=items)", "cannot take", "test_dl"),
    "a folder for test_dl": Slip(
        "images().test_dl(Path('digits'))", "list of items", "get_image_files", ("Path", "get_image_files")
    ),
    "no files for test_dl": Slip(
        "images().test_dl(get_image_files('test'))", "no items", "wrong path", ("'test'", "'digits'")
    ),
}

FILES = {
    "weights for load_learner": Slip(
        "load_learner(vision().save('stage1'))", "only a model's weights", "learn.load", "vision().load('stage1')"
    ),
    "an export for learn.load": Slip(
        "vision().export(); vision().load('export.pkl')", "there is export.pkl", "load_learner"
    ),
    "an export that is named as weights": Slip(
        "Path('models').mkdir(exist_ok=True); vision().export('models/best.pth'); vision().load('best')",
        "from learn.export",
        "load_learner",
    ),
    "the ending twice": Slip(
        "vision().save('stage1'); vision().load('stage1.pth')", "no file.*pth.pth", "Pass '.*stage1'", ("1.pth", "1")
    ),
    "an export in the data's folder": Slip(
        "learn = vision(); learn.path = Path('sizes'); learn.export('pets.pkl'); load_learner('pets.pkl')",
        "no file pets.pkl",
        "'sizes/pets.pkl'",
        "load_learner('sizes/pets.pkl')",
    ),
    "a folder for load_learner": Slip(
        "vision().export(); load_learner('.', 'export.pkl')",
        "is a folder",
        "one argument",
        "load_learner(Path('.') / 'export.pkl')",
    ),
    "an export that needs the user's module": Slip(
        "export_with_module(); load_learner('export.pkl')",
        "export-needs-code.*my_labels",
        "my_labels.py beside",
        "Path('my_labels.txt').rename('my_labels.py'); importlib.invalidate_caches(); load_learner('export.pkl')",
    ),
    "an export that needs a notebook's function": Slip(
        "export_with_function(); load_learner('export.pkl')",
        "export-needs-code.*is_one",
        "Define",
        "sys.modules['__main__'].is_one = lambda name: 'one' in name; load_learner('export.pkl')",
    ),
    "an export with an open file": Slip(
        "learn = vision().add_cb(CSVLogger()); dls = learn.dls; learn.fit(1); learn.export()",
        "export-failed.*csv_logger",
        "remove_cb",
        then="learn.dls = dls; learn.export()",
    ),
    "a PyTorch model for load_learner": Slip(
        "torch.save(network(), 'net.pkl'); load_learner('net.pkl')",
        "PyTorch model",
        "torch.load",
        "Learner(images(), torch.load('net.pkl', weights_only=False))",
    ),
    "the name of saved weights for load_learner": Slip(
        "vision().save('stage1'); load_learner('stage1')",
        "there is models/stage1.pth",
        "use learn.load",
        ("load_learner", "vision().load"),
    ),
    "an encoder that was not saved": Slip(
        "classifier(texts(text_vocab=words().vocab)).load_encoder('words')",
        "no file",
        "save_encoder",
        ("classifier", "language_model().save_encoder('words'); classifier"),
    ),
    "a Git LFS pointer": Slip(
        "Path('export.pkl').write_text('version 1'); load_learner('export.pkl')",
        "not a whole file",
        "git lfs pull",
        "exported()",
    ),
    "half an export": Slip(
        "exported(); os.truncate('export.pkl', 5000); load_learner('export.pkl')",
        "not a whole file",
        "again",
        "exported()",
    ),
    "an export into a folder that is not there": Slip(
        "learn = vision(); learn.export('out/export.pkl')",
        "out is read-only or does not exist",
        "mkdir",
        then="vision().export('out/export.pkl')",
    ),
    "weights for another number of classes": Slip(
        "Learner(images(), simple_cnn(5)).save('five'); learn = Learner(images(), simple_cnn()); learn.load('five')",
        "load-mismatch.*do not fit",
        "load_state_dict",
        then="learn.fit(1)",
    ),
    "an encoder with other words": Slip(
        "language_model().save_encoder('words'); classifier(texts(slice(12))).load_encoder('words')",
        "load-mismatch.*encoder.weight",
        "text_vocab=",
        ("slice(12)", "slice(12), text_vocab=words().vocab"),
    ),
}

PREDICTIONS = {
    "a loader for predict": Slip(
        "learn = vision(); dl = learn.dls.test_dl(files); learn.predict(dl)", "got a loader", "get_preds"
    ),
    "files for predict": Slip("learn, items = vision(), files; learn.predict(items)", "cannot take", "get_preds"),
    "a file that is not there": Slip(
        "vision().predict('photo.jpg')", "no file photo.jpg", "exists", ("'photo.jpg'", "files[0]")
    ),
    "a file with another ending": Slip(
        "vision().predict('digits/one/one_1.jpg')", "no file", "'digits/one/one_1.png'", ("jpg", "png")
    ),
    "an array of floats": Slip(
        "learn, item = vision(), np.random.rand(16, 16, 3); learn.predict(item)", "float64", r"\* 255"
    ),
    "an array with its channels first": Slip(
        "learn, item = vision(), np.full((3, 16, 16), 200, 'uint8'); learn.predict(item)", r"\(3, 16, 16\)", "transpose"
    ),
    "a batch of one tensor": Slip(
        "learn, item = vision(), torch.rand(1, 3, 16, 16); learn.predict(item)", "Tensor", "squeeze"
    ),
    "an RGBA image": Slip(
        "learn, item = vision(), Image.new('RGBA', (16, 16)); learn.predict(item)", "RGBA", "convert.'RGB'"
    ),
    "a grey image": Slip(
        "learn, item = vision(), Image.open(files[0]).copy(); learn.predict(item)", "mode L", "convert.'RGB'"
    ),
    "an image that is only opened": Slip(
        "vision().predict(Image.open(files[0]))", "has not read", "PILImage.create", ("Image.open", "PILImage.create")
    ),
    "one row of ratings": Slip(
        "learn = collab(); learn.get_preds(dl=learn.dls.test_dl(ratings[:1]))",
        "single row",
        "reorder=False",
        ("]))", "]), reorder=False)"),
    ),
    "an image of another size": Slip(
        "vision().predict(Image.new('RGB', (40, 40)))", r"\(40, 40\)", "size", ("40, 40", "16, 16")
    ),
    "an open file": Slip(
        "vision().predict(io.BytesIO(files[0].read_bytes()))",
        "from a BytesIO",
        "PILImage.create",
        ("io.BytesIO", "PILImage.create"),
    ),
    "test files in the wrong folder": Slip(
        "learn = vision(); learn.get_preds(dl=learn.dls.test_dl([Path('test', f) for f in files]))",
        "no file test/digits",
        "name is built",
        ("'test', f", "f"),
    ),
    "more outputs than classes": Slip(
        "learn = Learner(images(), simple_cnn(9)); learn.model[3].bias.data[-1] = 99; learn.predict(files[0])",
        r"more outputs.*\(3\)",
        "3 outputs",
        ("(9)", "(3)"),
    ),
    "a row that has its target": Slip(
        "learn, row = tabular('hue'), wine.iloc[0]; learn.predict(row)", "still has its target", "row.drop"
    ),
    "a row that was turned into a table": Slip(
        "learn = tabular(); learn.get_preds(dl=learn.dls.test_dl(wine.iloc[0].to_frame().T))",
        "Python objects",
        r"astype\(float\)",
        (".T)", ".T.astype({'ash': float}))"),
    ),
    "new rows with a placeholder for the target": Slip(
        "learn = tabular(); learn.get_preds(dl=learn.dls.test_dl(wine.assign(kind='?')))",
        "have a target",
        "drop",
        ("'?')", "'?').drop(columns=learn.dls.y_names)"),
    ),
    "a table for predict": Slip("tabular().predict(wine[:1])", "got a DataFrame", r"iloc\[0\]", ("[:1]", ".iloc[0]")),
    "a dictionary for predict": Slip(
        "tabular().predict(dict(ash=2.0, colour='dark'))",
        "got a dict",
        "pd.Series",
        ("(dict(ash=2.0, colour='dark')", "(pd.Series(dict(ash=2.0, colour='dark'))"),
    ),
    "a gap in a column that had none": Slip(
        "learn, train_df, df = tabular(), wine, wine[:5].assign(ash=np.nan); learn.dls.test_dl(df)",
        "'ash' has a missing value",
        "fillna",
        then="learn.get_preds(dl=learn.dls.test_dl(df))",
    ),
    "new rows that lack a column": Slip(
        "tabular().dls.test_dl(wine.drop(columns='ash'))",
        "called 'ash'",
        "a column 'ash'",
        (".drop(columns='ash')", ""),
    ),
    "new rows with a column renamed": Slip(
        "tabular().dls.test_dl(wine.rename(columns={'ash': 'Ash'}))",
        "called 'ash'",
        "'Ash': 'ash'",
        ("})", "}).rename(columns={'Ash': 'ash'})"),
    ),
    "numbers that arrive as text": Slip(
        "learn, df = tabular(), wine.astype(str); learn.dls.test_dl(df)",
        "'ash' holds",
        "to_numeric",
        then="learn.dls.test_dl(df)",
    ),
    "a row for a model of ratings": Slip(
        "learn, df = collab(), ratings[:1]; learn.predict(df.iloc[0])", "as a DataFrame", "get_preds"
    ),
    "new texts in another column": Slip(
        "texts().test_dl(reviews)",
        "called 'text'",
        "a column 'text'",
        ("reviews", "reviews.rename(columns={'review': 'text'})"),
    ),
}

SLIPS = {"loaders": LOADERS, "learners": LEARNERS, "results": RESULTS, "files": FILES, "predictions": PREDICTIONS}

# These were written after the checks, to see how they do on slips that they were not made for. Some are missed.
LATER = {
    "a relative path from the wrong folder": Slip(
        f"{FOLDER}('../input/digits', valid_pct=0.2)",
        "input/digits is not a folder",
        "folder that has",
        ("../input/", ""),
    ),
    "get_text_files in a folder of images": Slip(
        "DataBlock((ImageBlock, CategoryBlock), get_items=get_text_files, get_y=parent_label).dataloaders('digits')",
        "No items",
        "endings|get_image_files",
        ("text_", "image_"),
    ),
    "a label file that is not there": Slip(
        "labels.to_csv('digits/train.csv', index=False); ImageDataLoaders.from_csv('digits')",
        "no file.*labels.csv",
        "csv_fname",
        ("csv('digits')", "csv('digits', csv_fname='train.csv')"),
    ),
    "the ending twice in a table of files": Slip(
        f"{FRAME}(labels, 'digits', suff='.png')", "no file.*png.png", "suff=", (", suff='.png'", "")
    ),
    "a label looked up by path in a dictionary of names": Slip(
        f"{PATHS}('.', files, lambda f: {{x.name: 'a' for x in files}}[f])",
        "failed on item",
        "name",
        ("[f]", "[f.name]"),
    ),
    "a label function with two arguments": Slip(
        f"{NAMES}('.', files, lambda name, path: name[0])",
        "positional argument",
        "work for|one argument",
        (", path:", ":"),
    ),
    "parent_label is called": Slip(
        f"{BLOCK}, get_y=parent_label(files[0])).dataloaders(files)",
        "must be functions",
        "parent_label|without calling",
        ("(files[0])", ""),
    ),
    "Resize without a size": Slip("images(item_tfms=Resize)", "Resize", r"Resize\(", ("Resize", "Resize(8)")),
    "Resize among the batch_tfms": Slip(
        f"{FOLDER}('sizes', valid_pct=0.2, bs=8, batch_tfms=Resize(16)).one_batch()",
        "size",
        "item_tfms=Resize",
        ("batch_tfms", "item_tfms"),
    ),
    "masks under another name": Slip(
        "SegmentationDataLoaders.from_label_func('.', files, lambda f: Path('masks', f.stem + '_P.png'))",
        "no file masks",
        "get_y|label_func",
        ("_P.png", ".png"),
    ),
    "two label columns that are not one-hot": Slip(
        f"{FRAME}(labels.assign(a=1.5, b='x'), 'digits', label_col=['a', 'b'])",
        "types|numbers and text",
        "text",
        ("a=1.5", "a='1.5'"),
    ),
    "one string for two columns": Slip(
        f"{TABLE}(wine, procs=Normalize, cont_names='ash, hue', y_names='kind')",
        "called 'ash, hue'",
        "one of those|list",
        ("'ash, hue'", "['ash', 'hue']"),
    ),
    "prices with a currency sign": Slip(
        f"{TABLE}(wine.assign(ash='$' + wine.ash.astype(str)), procs=Normalize, cont_names='ash', y_names='kind')",
        r"'ash' holds '\$",
        "strip|replace|remove",
        ("'$' + wine.ash.astype(str)", "wine.ash"),
    ),
    "a gap only in the validation rows": Slip(
        f"{TABLE}(wine.assign(ash=wine.ash.where(wine.index > 0)), procs=FillMissing, cont_names='ash', "
        "y_names='kind', valid_idx=[0, 1])",
        "'ash' has a missing",
        "fillna",
        ("> 0)", "> 0).fillna(wine.ash.median())"),
    ),
    "a misspelt user column": Slip(
        "CollabDataLoaders.from_df(ratings, user_name='userId')", "called 'userId'", "'user'", ("userId", "user")
    ),
    "texts without train and valid folders": Slip(
        "TextDataLoaders.from_folder('reviews', **TOK)", "reviews/train", "valid_pct", ("**", "valid_pct=0.2, **")
    ),
    "a list of loaders for a learner": Slip(
        "Learner(list(pytorch().loaders), nn.Linear(13, 3))",
        "needs DataLoaders",
        "DataLoaders",
        (
            "list(pytorch().loaders), nn.Linear(13, 3)",
            "DataLoaders(*pytorch().loaders), nn.Linear(13, 3), CrossEntropyLossFlat()",
        ),
    ),
    "the architecture before the loaders": Slip(
        "vision_learner(resnet18, images(), pretrained=False)",
        "needs DataLoaders",
        "first|order",
        ("resnet18, images()", "images(), resnet18"),
    ),
    "a number as a table's layers": Slip(
        "tabular_learner(tabular().dls, layers=200)", "layers", r"\[200\]", ("200", "[200]")
    ),
    "a built network for unet_learner": Slip(
        "unet_learner(masks(codes=['a', 'b']), resnet18(), pretrained=False)",
        "built already",
        "without parentheses",
        ("18()", "18"),
    ),
    "one loader for a text classifier": Slip(
        "classifier(texts().train)", "needs DataLoaders", "DataLoaders", (".train", "")
    ),
    "TTA from fastai's first version": Slip("vision().TTA()", "no 'TTA'", "learn.tta", ("TTA", "tta")),
    "the recorder's plot from fastai's first version": Slip(
        "learn = vision(); learn.fit(1); learn.recorder.plot()",
        "plot",
        "plot_lr_find|plot_loss",
        ("plot()", "plot_loss()"),
    ),
    "top losses of an exported learner": Slip(
        "Interpretation.from_learner(exported()).plot_top_losses(4)",
        "empty-loader",
        "learn.dls = dls",
        "learn = exported(); learn.dls = images(); Interpretation.from_learner(learn).plot_top_losses(4)",
    ),
    "a dataset for validate": Slip(
        "learn = vision(); learn.validate(dl=learn.dls.valid_ds)",
        "takes a loader",
        "test_dl",
        ("learn.dls.valid_ds", "learn.dls.test_dl(files, with_labels=True)"),
    ),
    "a model's folder twice": Slip(
        "vision().save('best'); vision().load('models/best')", "no file", "best'", ("models/", "")
    ),
    "an empty export": Slip(
        "Path('export.pkl').touch(); load_learner('export.pkl')", "not a whole file", "again", "exported()"
    ),
    "a zipped export": Slip(
        "vision().export('split/m.pkl'); shutil.make_archive('m', 'zip', 'split'); load_learner('m.zip')",
        "zip|archive",
        "[Uu]npack",
        "load_learner('split/m.pkl')",
    ),
    "an encoder's file for learn.load": Slip(
        "language_model().save_encoder('words'); classifier(texts(text_vocab=words().vocab)).load('words')",
        "do not fit",
        "load_encoder",
        (".load(", ".load_encoder("),
    ),
    "a palette image": Slip(
        "learn, item = vision(), Image.new('P', (16, 16)); learn.predict(item)", "mode P", "convert"
    ),
    "an array of whole numbers": Slip(
        "learn, item = vision(), np.full((16, 16, 3), 200); learn.predict(item)", "int64", "uint8"
    ),
    "bytes that are no image": Slip(
        "vision().predict(b'<html>')", "cannot identify", "form that", ("b'<html>'", "files[0].read_bytes()")
    ),
    "a list as a table's row": Slip(
        "tabular().predict([2.0, 'dark'])",
        "got a list",
        "pd.Series",
        ("[2.0, 'dark']", "pd.Series({'ash': 2.0, 'colour': 'dark'})"),
    ),
    "one row for a table's test_dl": Slip(
        "learn, df = tabular(), wine[:1]; learn.dls.test_dl(df.iloc[0])", "as a DataFrame", "get_preds"
    ),
}

# A second such batch, after the kinds of trouble that beginners ask about
FIT = "Learner(dls, simple_cnn()).fit(1)"
LATEST = {
    "a fit without get_y": Slip(
        f"dls = {BLOCK}).dataloaders(files, bs=8); {FIT}",
        "own path",
        "get_y=parent_label",
        ("Block))", "Block), get_y=parent_label)"),
    ),
    "a splitter without get_y": Slip(
        f"{BLOCK}, get_items=get_image_files, splitter=RandomSplitter()).dataloaders('digits', "
        "bs=8).valid.show_batch()",
        "own path",
        "get_y=parent_label",
        ("get_items", "get_y=parent_label, get_items"),
    ),
    "a folder that from_name_func does not have": Slip(
        f"{NAMES}('images', get_image_files('images'), lambda x: x[0])",
        "No items",
        "wrong path",
        ("files('images'", "files('digits'"),
    ),
    "the label function before the files": Slip(
        f"{NAMES}('.', lambda x: x[0], files)",
        "fnames must",
        "second argument",
        ("lambda x: x[0], files", "files, lambda x: x[0]"),
    ),
    "a folder's listing as the files": Slip(
        f"{PATHS}('.', Path('digits').ls(), lambda x: 'a')",
        "is a folder",
        "get_image_files",
        ("Path('digits').ls()", "get_image_files('digits')"),
    ),
    "a text file among the images": Slip(
        f"Path('digits/one/notes.txt').write_text('a'); {PATHS}('.', Path('digits/one').ls(), "
        "parent_label, valid_pct=0, bs=15).one_batch()",
        "notes.txt",
        "leave it out",
        f"{PATHS}('.', get_image_files('digits/one'), parent_label, valid_pct=0, bs=8).one_batch()",
    ),
    "file names as text for x.name": Slip(
        f"{BLOCK}, get_y=lambda x: x.parent.name).dataloaders(list(map(str, files)))",
        "failed on item",
        "Path",
        ("x.parent", "Path(x).parent"),
    ),
    "split on a Path": Slip(
        f"{PATHS}('.', files, lambda x: x.split('_')[0])", "failed on item", "x.name", ("x.split", "x.name.split")
    ),
    "valid_pct as a percentage": Slip(
        f"{FOLDER}('digits', valid_pct=20)", "none of the 42|valid_pct", r"valid_pct=0\.2", ("20", "0.2")
    ),
    "a size as item_tfms": Slip(
        "images(item_tfms=16).show_batch()", "item_tfms|transform", r"Resize\(", ("16", "Resize(16)")
    ),
    "aug_transforms is not called": Slip(
        "images(batch_tfms=aug_transforms).show_batch()",
        "aug_transforms",
        r"aug_transforms\(\)|parentheses",
        ("transforms", "transforms()"),
    ),
    "aug_transforms in a list": Slip(
        "images(batch_tfms=[aug_transforms(), Normalize.from_stats(*imagenet_stats)]).show_batch()",
        "list",
        r"\*aug_transforms",
        ("[aug", "[*aug"),
    ),
    "torchvision's transforms as item_tfms": Slip(
        "import torchvision.transforms as T; images(item_tfms=T.Resize(8)).show_batch()",
        "torchvision",
        "Resize",
        ("T.Resize", "Resize"),
    ),
    "three blocks and two getters": Slip(
        "DataBlock((ImageBlock, CategoryBlock, CategoryBlock), get_y=[parent_label] * 2).dataloaders(files)",
        "get_y|n_inp",
        "n_inp=",
        ("get_y", "n_inp=1, get_y"),
    ),
    "ColSplitter without its column": Slip(
        f"{BLOCK}, get_x=ColReader(0, 'digits/'), get_y=ColReader(1), "
        "splitter=ColSplitter('valid')).dataloaders(labels)",
        "called 'valid'",
        "'is_valid'",
        ("'valid'", "'is_valid'"),
    ),
    "ColReader on a list of files": Slip(
        f"{BLOCK}, get_y=ColReader('label')).dataloaders(files)",
        "ColReader",
        "DataFrame|parent_label",
        ("ColReader('label')", "parent_label"),
    ),
    "a file's name as a DataBlock's table": Slip(
        f"labels.to_csv('labels.csv'); {BLOCK}, get_x=ColReader('file', 'digits/'), "
        "get_y=ColReader('label')).dataloaders('labels.csv')",
        "labels.csv",
        "DataFrame",
        ("loaders('labels.csv')", "loaders(pd.read_csv('labels.csv'))"),
    ),
    "a folder for from_csv": Slip(
        "TabularDataLoaders.from_csv('digits', y_names='kind')",
        "folder",
        "file",
        "wine.to_csv('wine.csv'); TabularDataLoaders.from_csv('wine.csv', cont_names='ash', y_names='kind')",
    ),
    "a date among the continuous columns": Slip(
        f"{TABLE}(wine.assign(day=pd.Timestamp('2020')), procs=Normalize, cont_names=['ash', 'day'], y_names='kind')",
        "'day' holds",
        "add_datepart",
        ("['ash', 'day']", "'ash', cat_names=[]"),
    ),
    "the target among the inputs": Slip(
        f"{TABLE}(wine, procs=Normalize, cont_names=['ash', 'hue'], y_names='hue').show_batch()",
        "'hue' is named twice",
        "target",
        ("'ash', 'hue'", "'ash'"),
    ),
    "categories without procs": Slip(
        f"tabular_learner({TABLE}(wine.assign(year=1), cat_names='year', cont_names='ash', y_names='kind'))",
        "Categorify|categories",
        "Categorify",
        ("cat_names", "procs=Categorify, cat_names"),
    ),
    "a column named twice": Slip(
        f"{TABLE}(wine, procs=[FillMissing, Normalize], cont_names=['ash', 'ash'], y_names='kind')",
        "twice",
        "once",
        ("'ash', 'ash'", "'ash'"),
    ),
    "an array as a table": Slip(
        f"{TABLE}(wine.values, cont_names='ash', y_names='kind')", "DataFrame", "DataFrame", (".values", "")
    ),
    "a text column by another name": Slip(
        "texts(text_col='text')", "called 'text'", "one of those|'review'", ("'text'", "'review'")
    ),
    "a label column for texts that is not there": Slip(
        "texts(text_col='review', label_col='sentiment')",
        "called 'sentiment'",
        "^Use one of those",
        ("sentiment", "label"),
    ),
    "TextBlock without from_df": Slip(
        "DataBlock((TextBlock, CategoryBlock), get_x=ColReader(0), get_y=ColReader(1)).dataloaders(reviews)",
        "TextBlock",
        "from_df",
        "texts()",
    ),
    "a learner's metric is called": Slip(
        "Learner(images(), network(), metrics=accuracy())",
        "accuracy",
        "parentheses|metrics=accuracy",
        ("accuracy()", "accuracy"),
    ),
    "a metric in quotes": Slip(
        "Learner(images(), network(), metrics=['accuracy']).fit(1)", "metric", "quotes", ("'accuracy'", "accuracy")
    ),
    "a metric that is not called": Slip(
        "Learner(images(), network(), metrics=F1Score).fit(1)",
        "F1Score",
        r"F1Score\(",
        ("F1Score", "F1Score(average='macro')"),
    ),
    "a number as y_range": Slip(
        "collab_learner(collab().dls, y_range=5.5).fit(1)", "y_range", r"y_range=\(", ("5.5", "(0, 5.5)")
    ),
    "images for tabular_learner": Slip(
        "tabular_learner(images())", "table", "vision_learner|TabularDataLoaders", ("images()", "tabular().dls")
    ),
    "a table's loaders for collab_learner": Slip(
        "collab_learner(tabular().dls)", "user|ratings", "CollabDataLoaders", ("tabular", "collab")
    ),
    "create_cnn": Slip(
        "create_cnn(images(), resnet18)",
        "create_cnn",
        "vision_learner",
        "vision_learner(images(), resnet18, pretrained=False)",
    ),
    "ImageDataBunch": Slip(
        "ImageDataBunch.from_folder('digits', valid_pct=0.2)",
        "ImageDataBunch",
        "ImageDataLoaders",
        ("Bunch", "Loaders"),
    ),
    "the classes of fastai's first version": Slip("images().classes", "classes", "vocab", ("classes", "vocab")),
    "max_lr for fit_one_cycle": Slip(
        "vision().fit_one_cycle(1, max_lr=1e-3)", "max_lr", "lr_max", ("max_lr", "lr_max")
    ),
    "rows for show_batch": Slip("images().show_batch(rows=2)", "rows", "nrows", ("rows", "nrows")),
    "an Interpretation of the loaders": Slip(
        f"learn = vision(); {INTERPRET}(learn.dls)", "needs the learner", "from_learner"
    ),
    "a confusion matrix of a plain Interpretation": Slip(
        "Interpretation.from_learner(vision()).plot_confusion_matrix()",
        "Interpretation",
        "ClassificationInterpretation",
        ("Interp", "ClassificationInterp"),
    ),
    "tta after load_learner": Slip(
        "learn = exported(); learn.tta()",
        "empty-loader",
        "learn.dls = dls",
        "learn = exported(); learn.dls = images(); learn.tta()",
    ),
    "show_batch after load_learner": Slip(
        "exported().dls.show_batch()", "empty-loader.*load_learner", "learn.dls = dls", "images().show_batch()"
    ),
    "test_dl on the learner": Slip(
        "vision().test_dl(files)", "no 'test_dl'", "learn.dls.test_dl", (".test", ".dls.test")
    ),
    "learn.path as text": Slip(
        "learn = vision(); learn.path = 'sizes'; learn.export()", "learn.path", r"Path\(", ("'sizes'", "Path('sizes')")
    ),
    "an export under another name": Slip(
        "vision().export('pets.pkl'); load_learner('model.pkl')",
        "no file model.pkl",
        "learn.export|pets.pkl",
        ("model.pkl", "pets.pkl"),
    ),
    "an export without its ending": Slip(
        "vision().export(); load_learner('export')", "no file export", "'export.pkl'", ("'export'", "'export.pkl'")
    ),
    "an export's whole path for learn.load": Slip(
        "vision().export(); vision().load(Path('export.pkl').absolute())", "export.pkl", "load_learner"
    ),
    "save_encoder's file for load_learner": Slip(
        "language_model().save_encoder('words'); load_learner('models/words.pth')",
        "weights",
        "learn.load",
        "language_model().load_encoder('words')",
    ),
    "a web address for predict": Slip(
        "vision().predict('https://example.invalid/cat.jpg')", "no file", "download_url", "vision().predict(files[0])"
    ),
    "file names as text for predict": Slip(
        "learn, items = vision(), list(map(str, files)); learn.predict(items)",
        "list|one item",
        "test_dl",
        ("predict(items)", "get_preds(dl=learn.dls.test_dl(items))"),
    ),
    "nothing for predict": Slip("vision().predict(None)", "None", "item", ("None", "files[0]")),
    "an RGBA array": Slip(
        "learn, item = vision(), np.full((16, 16, 4), 9, 'uint8'); learn.predict(item)", r"\(16, 16, 4\)", "convert"
    ),
    "a row that lacks a column": Slip(
        "tabular().predict(pd.Series({'colour': 'dark'}))",
        "called 'ash'",
        "a column 'ash'",
        ("'dark'", "'dark', 'ash': 2.0"),
    ),
    "a row with a gap": Slip(
        "tabular().predict(pd.Series({'colour': 'dark', 'ash': None}))",
        "'ash' has a missing",
        "fillna",
        ("None", "2.0"),
    ),
    "a file's name for a table's test_dl": Slip(
        "wine.to_csv('test.csv'); tabular().dls.test_dl('test.csv')",
        "DataFrame",
        "DataFrame|read_csv",
        ("dl('test.csv')", "dl(pd.read_csv('test.csv'))"),
    ),
    "nothing for test_dl": Slip(
        "learn = classifier(texts()); learn.get_preds(dl=learn.dls.test_dl(None))",
        "None",
        "list|items",
        ("None", "['a good film']"),
    ),
    "test files with labels that they lack": Slip(
        "learn = vision(); learn.get_preds(dl=learn.dls.test_dl(get_image_files('masks'), with_labels=True))",
        "label",
        "with_labels",
        (", with_labels=True", ""),
    ),
    "a pair of ids for predict": Slip(
        "learn, df = collab(), ratings[:1]; learn.predict((1, 2))", "DataFrame", "get_preds"
    ),
}

# A third such batch: what goes wrong when the course's notebooks are run on one's own data
BEARS = "DataBlock((ImageBlock, CategoryBlock), get_items=get_image_files, get_y=parent_label"
ROWS = "get_x=ColReader('file', pref='digits/'), get_y=ColReader('label')"
OWN_DATA = {
    "a search that downloaded nothing": Slip(
        f"Path('bears/black').mkdir(parents=True); {BEARS}).dataloaders(Path('bears'))",
        "No items.*bears holds black",
        "folder that has",
        f"{BEARS}).dataloaders(Path('digits'))",
    ),
    "summary on a wrong path": Slip(
        f"{BEARS}).summary(Path('digit'))", "digit is not a folder", "'digits'", ("'digit'", "'digits'")
    ),
    "summary on images of several sizes": Slip(
        f"{BEARS}).summary(Path('sizes'), bs=8)", "size", "Resize", ("label)", "label, item_tfms=Resize(16))")
    ),
    "ls on a path that is text": Slip(
        "path = 'digits'; path.ls()", "text|str", r"Path\(", ("'digits'", "Path('digits')")
    ),
    "a misspelt argument of DataBlock": Slip(
        f"{BEARS}, item_tfm=Resize(8)).dataloaders('digits')", "item_tfm", "item_tfms", ("tfm=", "tfms=")
    ),
    "dataloaders without a source": Slip(
        f"{BEARS}).dataloaders(bs=8)", "source", "folder|source", ("(bs", "('digits', bs")
    ),
    "a label that only a validation image has": Slip(
        f"{FRAME}(labels.assign(label=['rare', *labels.label[1:]]), 'digits', valid_col='is_valid', bs=8)"
        ".valid.one_batch()",
        "bad-item.*rare",
        "training set",
        ("['rare', *labels.label[1:]]", "labels.label"),
    ),
    "get_x gives a Path plus text": Slip(
        f"{BLOCK}, get_x=lambda r: Path('digits') + r['file'], get_y=ColReader(1)).dataloaders(labels)",
        "failed on item.*unsupported operand",
        "work for|/",
        (") + r", ") / r"),
    ),
    "a valid column of words": Slip(
        f"{FRAME}(labels.assign(is_valid=np.where(labels.is_valid, 'valid', 'train')), 'digits', valid_col='is_valid')",
        "none of the 42",
        "column",
        ("np.where(labels.is_valid, 'valid', 'train')", "labels.is_valid"),
    ),
    "one block for two getters": Slip(
        f"DataBlock(ImageBlock, {ROWS}).dataloaders(labels)",
        "block",
        "blocks=|CategoryBlock",
        ("(ImageBlock", "((ImageBlock, CategoryBlock)"),
    ),
    "the blocks in the wrong order": Slip(
        "DataBlock((CategoryBlock, ImageBlock), get_y=parent_label).dataloaders(files)",
        "order|target",
        r"\(ImageBlock, CategoryBlock\)|order",
        ("CategoryBlock, ImageBlock", "ImageBlock, CategoryBlock"),
    ),
    "Normalize without the star": Slip(
        "images(batch_tfms=Normalize.from_stats(imagenet_stats))",
        "std",
        r"\*",
        ("(imagenet", "(*imagenet"),
    ),
    "grey images for a network of three channels": Slip(
        "dls = DataBlock((ImageBlock(PILImageBW), CategoryBlock), get_y=parent_label).dataloaders(files, bs=8); "
        "vision_learner(dls, resnet18, pretrained=False).fit(1)",
        "shape-mismatch",
        "n_in=1",
        ("pretrained=False).fit(1)", "pretrained=False, n_in=1)"),
    ),
    "a table's valid_idx is a share": Slip(
        f"{TABLE}(wine, cont_names='ash', y_names='kind', valid_idx=0.2)",
        "valid_idx|split",
        "positions|list",
        ("0.2", "[0, 1]"),
    ),
    "valid_pct for a table": Slip(
        "TabularPandas(wine, cont_names='ash', y_names='kind', valid_pct=0.2)",
        "valid_pct",
        "splits",
        ("valid_pct=0.2", "splits=RandomSplitter(0.2)(wine)"),
    ),
    "ranges as a table's splits": Slip(
        "TabularPandas(wine, cont_names='ash', y_names='kind', splits=(range(99), range(99, 178)))",
        "lists",
        "list",
        ("range(99), range(99, 178)", "list(range(99)), list(range(99, 178))"),
    ),
    "a table's columns as an Index": Slip(
        "TabularPandas(wine, procs=[Normalize], cont_names=wine.columns, y_names='kind')",
        "list of names",
        "one list",
        ("wine.columns", "['ash', 'hue']"),
    ),
    "a column in place of its name": Slip(
        f"{TABLE}(wine, cont_names='ash', y_names=wine['kind'])",
        "name",
        "y_names|name",
        ("wine['kind']", "'kind'"),
    ),
    "a table with fewer rows than a batch": Slip(
        f"{TABLE}(wine[:50], cont_names='ash', y_names='kind').show_batch()", "bs=64", "bs", ("'kind'", "'kind', bs=8")
    ),
    "an Interpretation of a table's whole-number classes": Slip(
        f"dls = {TABLE}(wine.assign(kind=wine.index % 3), cont_names='ash', y_names='kind'); "
        f"{INTERPRET}(tabular_learner(dls, [4]))",
        "names of the classes",
        "CategoryBlock",
        ("y_names='kind'", "y_names='kind', y_block=CategoryBlock"),
    ),
    "a learner without an architecture": Slip(
        "vision_learner(images(), pretrained=False)", "arch", "resnet|arch", ("(), ", "(), resnet18, ")
    ),
    "metric for metrics": Slip(
        "vision_learner(images(), resnet18, pretrained=False, metric=error_rate)",
        "'metric'",
        "metrics",
        ("metric=", "metrics="),
    ),
    "ps for a table's learner": Slip(
        "tabular_learner(tabular().dls, layers=[8], ps=0.1)", "'ps'", "config", ("ps=0.1", "config=dict(ps=0.1)")
    ),
    "two rates from lr_find": Slip(
        "lr_min, lr_steep = tabular().lr_find(num_it=40, show_plot=False)",
        "lr_find",
        "suggest_funcs",
        ("False", "False, suggest_funcs=(minimum, steep)"),
    ),
    "epoch for epochs": Slip("vision().fine_tune(epoch=1)", "epoch", "epochs", ("epoch", "epochs")),
    "a fit after load_learner": Slip(
        "learn = exported(); learn.fine_tune(1); learn.show_results()",
        "empty-loader",
        "learn.dls = dls",
        ("; learn.fine", "; learn.dls = images(); learn.fine"),
    ),
    "the cleaner before it was imported": Slip(
        "ImageClassifierCleaner(vision())",
        "ImageClassifierCleaner",
        "from fastai.vision.widgets import",
        "from fastai.vision.all import *",
    ),
    "results after the cleaner deleted a file": Slip(
        f"learn = vision(); learn.dls.valid_ds.items[2].unlink(); {INTERPRET}(learn)",
        "bad-item.*png",
        "loaders again|leave it out",
        f"{INTERPRET}(vision())",
    ),
    "a learner for load_learner": Slip(
        "learn = vision(); learn.export(); load_learner(learn)", "file", "export", ("r(learn)", "r('export.pkl')")
    ),
    "the result of export is used": Slip(
        "load_learner(vision().export())", "None", "export.pkl", "vision().export(); load_learner('export.pkl')"
    ),
    "load_learner of fastai's first version": Slip(
        "vision().export(); load_learner(path='.', file='export.pkl')",
        "'path'",
        "fname",
        ("path='.', file=", "fname="),
    ),
    "an export to a folder": Slip(
        "vision().export('digits')", "digits.*folder", "file", ("'digits'", "'digits/export.pkl'")
    ),
    "a saved file for load_state_dict": Slip(
        "learn = vision(); learn.fit(1); network().load_state_dict(torch.load(learn.save('best'), weights_only=False))",
        "learn.save|opt",
        r"\['model'\]",
        ("False))", "False)['model'])"),
    ),
    "a folder for predict": Slip(
        "vision().predict('digits/one')", "is a folder", "get_image_files", ("'digits/one'", "files[0]")
    ),
    "an upload's memory for predict": Slip(
        "vision().predict(memoryview(files[0].read_bytes()))",
        "memoryview",
        "bytes|PILImage.create",
        ("memoryview", "bytes"),
    ),
    "an image for the model itself": Slip(
        "learn = vision(); learn.model(PILImage.create(files[0]))",
        "tensor",
        "predict",
        ("learn.model(", "learn.predict("),
    ),
    "a table's row of text from a form": Slip(
        "tabular().predict(pd.Series({'colour': 'dark', 'ash': '2.1'}))",
        "'ash' holds",
        "to_numeric|float",
        ("'2.1'", "2.1"),
    ),
}

# These were found by looking for wrong answers, and each had one
MISLEADING = {
    "a table's path is left out": Slip(
        f"{TABLE}(wine, [Categorify, Normalize], ['colour'], ['ash'], 'kind').one_batch()",
        "second argument",
        "by name",
        ("wine, ", "wine, '.', "),
    ),
    "some of a table's columns as an Index": Slip(
        f"{TABLE}(wine, cont_names=wine.columns[:2], y_names='kind').show_batch()",
        "list of names",
        r"list\(df.columns",
        ("wine.columns[:2]", "list(wine.columns[:2])"),
    ),
    "a detached output": Slip(
        "learn = vision(); learn.model.register_forward_hook(lambda m, x, out: out.detach()); learn.fit(1)",
        r"no-gradient The loss has no gradient\.$",
        r"^learn.diagnose\(\)",
    ),
    "a confusion matrix of masks": Slip(
        f"learn = Learner(masks(codes=['a', 'b']), nn.Conv2d(3, 2, 1)); {INTERPRET}(learn)",
        "names of the classes",
        "SegmentationInterpretation",
        ("Classification", "Segmentation"),
    ),
    "a schedule's plot after a plain fit": Slip(
        "learn = vision(); learn.fit(1); learn.recorder.plot_sched()",
        "nothing to plot",
        "fit_one_cycle",
        ("fit(", "fit_one_cycle("),
    ),
    "a plot that fastai does not have": Slip(
        "vision().recorder.plot_metrics()", "no 'plot_metrics'", "^$", "vision().recorder"
    ),
    "weights that are named as the data's archive": Slip(
        "vision().load('digits')",
        "no file.*working folder",
        "learn.save",
        ("vision", "vision().save('digits'); vision"),
    ),
    "a mark for a gap among new rows' numbers": Slip(
        "tabular().dls.test_dl(wine[:2].assign(ash=['?', '2.1']))",
        "'ash' holds",
        "marks such as",
        ("'?', '2.1'", "2, 2.1"),
    ),
    "valid_pct in the place of train": Slip(
        f"{FOLDER}('digits', 0.2)", "no files in digits/0.2", "valid_pct=0.2", ("0.2", "valid_pct=0.2")
    ),
}

# A fourth such batch, written once the others had been dealt with
LAST = {
    "a home folder as a tilde": Slip(
        f"{FOLDER}('~/digits', valid_pct=0.2)", "digits is not a folder", "folder that has", ("~/", "")
    ),
    "one class's folder as the data": Slip(
        f"{FOLDER}('digits/one')", "No items|no files", "valid_pct|folder that has", ("/one'", "', valid_pct=0.2")
    ),
    "a pattern without parentheses": Slip(
        r"ImageDataLoaders.from_name_re('.', files, r'.+_\d+.png')", "finds no label", "parentheses", (".+", "(.+)")
    ),
    "a pattern for paths on names": Slip(
        r"ImageDataLoaders.from_name_re('.', files, r'/([^/]+)_\d+.png$')",
        "finds no label",
        "from_path_re",
        ("name_re", "path_re"),
    ),
    "a label that is no whole number": Slip(
        f"{NAMES}('.', files, lambda name: int(name.split('_')[0]))", "failed on item", "work for", ("[0])", "[1][0])")
    ),
    "get_y is a list of labels": Slip(
        f"{BLOCK}, get_y=list(labels.label)).dataloaders(files)",
        "getter|function",
        "function|from_lists",
        "ImageDataLoaders.from_lists('.', files, list(labels.label))",
    ),
    "a misspelt column for ColReader": Slip(
        f"{BLOCK}, {ROWS}).dataloaders(labels.rename(columns={{'label': 'Label'}}))",
        "called 'label'",
        "'Label'",
        ("Reader('label')", "Reader('Label')"),
    ),
    "a folder without its slash": Slip(
        f"{BLOCK}, {ROWS.replace('digits/', 'digits')}).dataloaders(labels)",
        "no file digits",
        "get_x",
        ("'digits'", "'digits/'"),
    ),
    "a splitter's list beyond the files": Slip(
        f"{BLOCK}, get_y=parent_label, splitter=IndexSplitter(range(40, 60))).dataloaders(files)",
        "beyond",
        "positions",
        ("60", "42"),
    ),
    "codes for a MaskBlock that is not called": Slip(
        "dls = DataBlock((ImageBlock, MaskBlock), get_y=lambda f: Path('masks', f.name)).dataloaders(files, bs=4); "
        "unet_learner(dls, resnet18, pretrained=False)",
        "how many outputs",
        "codes=",
        ("MaskBlock", "MaskBlock(codes=['a', 'b'])"),
    ),
    "a batch size as text": Slip(f"{FOLDER}('digits', valid_pct=0.2, bs='8').one_batch()", "bs", "8", ("'8'", "8")),
    "aug_transforms added to Normalize": Slip(
        "images(batch_tfms=aug_transforms() + Normalize.from_stats(*imagenet_stats))",
        "list",
        r"\[\*aug_transforms",
        ("aug_transforms() + Normalize.from_stats(*imagenet_stats)", "[*aug_transforms(), Normalize()]"),
    ),
    "a table's target is its index": Slip(
        f"{TABLE}(wine.set_index('kind'), cont_names='ash', y_names='kind')",
        "called 'kind'",
        "add a column",
        ("('kind')", "('kind').reset_index()"),
    ),
    "add_datepart has replaced the date": Slip(
        f"{TABLE}(add_datepart(wine.assign(date='2020-01-01'), 'date'), procs=Categorify, cat_names=['date'], "
        "cont_names='ash', y_names='kind')",
        "called 'date'",
        "one of those",
        ("['date']", "['Year']"),
    ),
    "dep_var of fastai's first version": Slip(
        "TabularPandas(wine, cont_names='ash', dep_var='kind')", "dep_var", "y_names", ("dep_var", "y_names")
    ),
    "a mask of rows as the splits": Slip(
        "TabularPandas(wine, cont_names='ash', y_names='kind', splits=(wine.ash > 2, wine.ash <= 2))",
        "splits",
        "list",
        ("(wine.ash > 2, wine.ash <= 2)", "(list(wine.index[wine.ash > 2]), list(wine.index[wine.ash <= 2]))"),
    ),
    "one list as the splits": Slip(
        "TabularPandas(wine, cont_names='ash', y_names='kind', splits=list(range(30)))",
        "two lists",
        "splits=",
        ("list(range(30))", "IndexSplitter(range(30))(wine)"),
    ),
    "n_factor for n_factors": Slip(
        "collab_learner(collab().dls, n_factor=5)", "n_factor", "n_factors", ("factor", "factors")
    ),
    "a module of networks as the architecture": Slip(
        "import torchvision; vision_learner(images(), torchvision.models.resnet, pretrained=False)",
        "network|architecture",
        "resnet18",
        (".resnet", ".resnet18"),
    ),
    "a text model for vision_learner": Slip(
        "vision_learner(texts(), resnet18, pretrained=False).fit(1)",
        "text",
        "text_classifier_learner",
        "classifier(texts()).fit(1)",
    ),
    "fit_one_cycle on the model": Slip("vision().model.fit_one_cycle(1)", "model", "learn", (".model", "")),
    "freeze_to misspelt": Slip("vision().freezeto(-1)", "freezeto", "freeze_to", ("freezeto", "freeze_to")),
    "interpret from fastai's first version": Slip(
        "learn = vision(); learn.interpret()", "no 'interpret'", "from_learner", f"{INTERPRET}(learn)"
    ),
    "a test_dl of the block's items for show_results": Slip(
        "learn = vision(); learn.show_results(learn.dls.test_dl(files, with_labels=True))",
        "place of ds_idx",
        "dl=",
        ("results(", "results(dl="),
    ),
    "a glob for test_dl": Slip(
        "images().test_dl(Path('digits').glob('*/*'))", "list", "list", ("Path('digits').glob('*/*')", "files")
    ),
    "a table of files for a folder's learner": Slip(
        "learn = vision(); learn.get_preds(dl=learn.dls.test_dl(labels))",
        "start from|items",
        "like those",
        ("labels", "files"),
    ),
    "a pickled learner for torch.load": Slip(
        "vision().export(); torch.load('export.pkl')", "export", "load_learner", ("torch.load", "load_learner")
    ),
    "weights of a deeper table model": Slip(
        "tabular().save('a'); tabular_learner(tabular().dls, [16, 16]).load('a')",
        "do not fit",
        "Build the model as",
        ("[16, 16]", "[8]"),
    ),
    "an array of OpenCV's floats from 0 to 255": Slip(
        "learn, item = vision(), np.full((16, 16, 3), 200, 'float32'); learn.predict(item)", "float32", "uint8"
    ),
    "a row of one-row columns": Slip(
        "tabular().predict(pd.Series({'ash': [2.0], 'colour': ['dark']}))",
        "holds|list",
        "one value|values",
        ("[2.0], 'colour': ['dark']", "2.0, 'colour': 'dark'"),
    ),
    "a column for a table's predict": Slip(
        "tabular().predict(wine['ash'])", "row|called", "iloc", ("['ash']", ".iloc[0]")
    ),
}

STEPS = SLIPS | {
    "second batch": LATER,
    "third batch": LATEST,
    "fourth batch": OWN_DATA,
    "fifth batch": LAST,
    "misleading once": MISLEADING,
}
